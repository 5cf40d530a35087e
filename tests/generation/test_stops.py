from hypothesis import given
from hypothesis import strategies as st

from ipu_bridge.generation.stops import StopFilter


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4)))
def test_the_pieces_join_up_to_the_text_before_the_first_stop(pieces, stops):
    stop_filter, seen, shown = StopFilter(stops), "", ""
    for piece in pieces:
        seen += piece
        shown += stop_filter.add(piece)
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert stop_filter.has_stopped == bool(found)
        if found:
            assert shown == seen[: min(found)]
            return
        held = seen.removeprefix(shown)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert shown + stop_filter.finish() == seen
