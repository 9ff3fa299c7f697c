from kvkeep.metrics.differences import differences

OURS = {"weights": "w", "dtype": "float16", "layout": "a", "config.engine": "vllm", "config.x": 1}


def test_a_field_that_only_one_has_is_a_difference():
    assert differences(OURS, OURS | {"config.x": 2, "config.y": 3}) == ["config.x", "config.y"]


def test_what_follows_from_the_dtype_or_the_engine_is_left_out():
    theirs = {"weights": "w", "dtype": "int8", "layout": "b", "config.engine": "sglang"}
    assert differences(OURS, theirs | {"config.y": 3}) == ["dtype", "config.engine"]
