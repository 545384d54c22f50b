import datetime
import re

import pytest

from newsreel.consumer.state import StateError
from newsreel.consumer.state.base import finished
from tests.consumer.state.maps import OnJSONFile


class TestJSONFile(OnJSONFile):
    @pytest.mark.parametrize(
        ("value", "why"),
        [
            ({1: "a"}, "shard.db['k'] has the key 1, which is not text"),
            ([0, (1, 2)], "shard.db['k'][1] is (1, 2), which would come back as [1, 2]"),
            ({"a"}, "is {'a'}, which would come back as ['a']"),
            (float("nan"), "is nan, which would come back as None"),
            (b"hi", "is b'hi', which would come back as 'aGk='"),
            (datetime.date(2020, 1, 2), "would come back as '2020-01-02'"),
            (object(), "type object is unsupported"),
            ("\ud800", "surrogates not allowed"),
        ],
    )
    def test_what_json_would_change_is_refused(self, host, value, why):
        shard = host.start(host.attach(), None)
        host.write(shard, k=value)
        with pytest.raises(StateError, match=re.escape(why)):
            shard.commit(b"one", finished())
        assert host.state(host.start(host.attach(), b"opened")) == {}

    def test_json_values_come_back_the_same(self, host):
        value = {"n": [None, True, 2**70, -0.1, 1e300, "\0\N{SNOWMAN}"], "": {}}
        host.commit(host.start(host.attach(), None), b"one", k=value)
        assert host.state(host.start(host.attach(), b"one")) == {"k": value}

    def test_a_query_cannot_change_the_state(self, host):
        shard = host.start(host.attach(), None)
        host.commit(shard, b"one", k=[1])
        for value in (2, object()):
            with pytest.raises(StateError, match="a query wrote"), shard.read() as db:
                db["k"].append(value)
            assert host.state(shard) == {"k": [1]}
        host.commit(shard, b"two")
        assert host.state(host.start(host.attach(), b"two")) == {"k": [1]}
