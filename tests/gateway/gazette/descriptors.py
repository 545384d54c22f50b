"""Compiles our .proto files. Run as a module, it saves the result beside them."""

import subprocess
import sys
import tempfile
from pathlib import Path

import newsreel.gateway.gazette

FOLDER = Path(newsreel.gateway.gazette.__file__).parent
SAVED = FOLDER / "descriptors.binpb"


def compile_protos():
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "descriptors")
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={FOLDER}"]
        sources = ["protocol.proto", "consumer.proto"]
        subprocess.run([*protoc, f"--descriptor_set_out={output}", *sources], check=True)
        return output.read_bytes()


if __name__ == "__main__":
    SAVED.write_bytes(compile_protos())
