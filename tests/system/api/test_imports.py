import grimp


def test_no_module_imports_itself_by_way_of_others():
    """Imports inside functions and for type checkers count too."""
    graph = grimp.build_graph("newsreel", cache_dir=None)
    cycles = [
        (module, *chain)
        for module in sorted(graph.modules)
        for imported in graph.find_modules_directly_imported_by(module)
        if (chain := graph.find_shortest_chain(imported, module))
    ]
    assert cycles == []
