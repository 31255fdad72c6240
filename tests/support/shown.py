"""What a reporting node sends the page."""


def _in_english(value):
    if isinstance(value, dict):
        is_message = value.keys() == {"words"}
        return value["words"]["en"] if is_message else {k: _in_english(v) for k, v in value.items()}
    return list(map(_in_english, value)) if isinstance(value, list) else value


def content_of(ui):
    return _in_english(ui["attention_router"][0]["content"])
