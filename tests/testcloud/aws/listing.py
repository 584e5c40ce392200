"""Filters and paging, as EC2's Describe calls do them."""

import re

from tests.testcloud.aws.wire import ApiError

MAX_FILTER_VALUES = 200


def _pattern(value):
    pieces = re.findall(r"\\.|.", value, re.DOTALL)
    return "".join({"*": ".*", "?": "."}.get(piece) or re.escape(piece[-1]) for piece in pieces)


def _reader(name, fields):
    if name.startswith("tag:"):
        return lambda item: item.tags.get(name[4:])
    if name == "tag-key":
        return lambda item: list(item.tags)
    if name not in fields:
        raise ApiError("InvalidParameterValue", f"The filter '{name}' is invalid")
    return fields[name]


def _texts(found):
    values = found if isinstance(found, list) else [found]
    return [str(v).lower() if isinstance(v, bool) else str(v) for v in values if v is not None]


def filtered(items, call, fields):
    """The items that pass the call's filters. `fields` maps a filter's name to a function of an item."""
    filters = call.params.get("Filters", [])
    if sum(len(f.get("Values", [])) for f in filters) > MAX_FILTER_VALUES:
        raise ApiError("FilterLimitExceeded", f"A call takes at most {MAX_FILTER_VALUES} filter values")
    for one in filters:
        read = _reader(one["Name"], fields)
        wanted = re.compile("|".join(map(_pattern, one.get("Values", []))), re.DOTALL)
        items = [item for item in items if any(map(wanted.fullmatch, _texts(read(item))))]
    return list(items)


def paged(cloud, call, items, *, key, largest, smallest=5):
    """One page and the next token. The token is the last key seen, so pages survive changes in between."""
    size = call.params.get("MaxResults", largest)
    if not smallest <= size <= largest:
        raise ApiError("InvalidParameterValue", f"MaxResults must be between {smallest} and {largest}")
    token = call.params.get("NextToken")
    if cloud.empty_first_page and not token:
        return [], ">"
    rest = sorted((item for item in items if not token or key(item) > token[1:]), key=key)
    page = rest[: min(size, cloud.page_size or size)]
    return page, ">" + key(page[-1]) if len(page) < len(rest) else None


def tag_list(tags):
    return [{"Key": key, "Value": value} for key, value in tags.items()] or None
