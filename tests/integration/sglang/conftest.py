collect_ignore = ["inside"]  # these import SGLang: see test_inside.py
