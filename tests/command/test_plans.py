from hypothesis import given
from hypothesis import strategies as st

from endpoint_handlers.hub import plans
from endpoint_handlers.hub.plans import Commit
from endpoint_handlers.project.card import Card, Credit, compose
from endpoint_handlers.project.files import Digest

listings = st.dictionaries(st.sampled_from("abcdef"), st.sampled_from("123").map(Digest))


def applied(plan, present, source):
    kept = {name: digest for name, digest in present.items() if name not in plan.removed}
    return kept | {name: source[name] for name in plan.written}


@given(listings, listings, listings, st.sets(st.sampled_from("abcdef")))
def test_a_publish_loses_nothing_of_the_owners_without_listing_it(wanted, present, recorded, kept):
    ours = plans.still_ours(recorded, present)
    plan = plans.plan_publish(wanted, present, ours, kept)
    after = applied(plan, present, wanted)
    assert wanted.items() <= after.items()
    assert set(plan.removed) <= ours.keys() - kept
    lost = {name for name in present if after.get(name) != present[name]}
    assert sorted(plan.foreign) == sorted(lost - ours.keys())
    assert plans.plan_publish(wanted, after, wanted, kept).empty


@given(listings, st.lists(listings, min_size=1, max_size=4))
def test_rolling_back_any_run_of_publishes_restores_the_start(start, publishes):
    present, records = start, [{}]
    for wanted in publishes:
        ours = plans.still_ours(records[0], present)
        plan = plans.plan_publish(wanted, present, ours, ())
        records.insert(0, {n: d for n, d in wanted.items() if n in plan.written or n in ours})
        present = applied(plan, present, wanted)
    plan = plans.plan_rollback(start, present, records)
    assert applied(plan, present, start) == start
    assert not plan.foreign


@given(st.lists(st.sampled_from(["publish", "rollback", "other"]), max_size=12))
def test_rollbacks_undo_publishes_like_a_stack(actions):
    history, stack = [Commit("0", "initial commit")], []
    for action in actions:
        title = "Upload files"
        if action == "publish":
            stack.append(history[0].id)
            title = plans.PUBLISH_TITLE.format(model="toy") + " (#3)"
        elif action == "rollback" and stack:
            title = plans.ROLLBACK_TITLE.format(commit=stack.pop())
        history.insert(0, Commit(str(len(history)), title))
        assert plans.before_last_publish(history) == (stack[-1] if stack else None)


@given(
    st.sampled_from(
        ["", "---\n---\n", "---\r\nlicense: mit\r\n---\r\n", "---\n{tags: [x]}\n---\n"]
    ),
    st.text().map("# {}".format),
    st.text(),
)
def test_a_card_keeps_its_owners_text_and_fields_and_then_stays_as_it_is(front, text, our_text):
    theirs = Card.parse((front + text).encode())
    ours = Card({"license": "apache-2.0", "tags": ["endpoints-template"]}, "", our_text)
    credit = Credit("lab/model", "abc", {"license": "other", "license_name": "lab-terms"})
    first, added = compose(ours, credit, theirs, {})
    published = Card.parse(first.encode())
    assert published.text.startswith(text)
    assert theirs.metadata.items() <= published.metadata.items()
    assert published.licence == (theirs.licence or credit.licence)
    assert compose(ours, credit, published, added) == (published, added)


def test_the_owners_front_matter_stays_as_typed():
    typed = "---\nlanguage: no  # Norwegian\nversion: 1.10\n"
    card, added = Card.parse(f"{typed}---\n".encode()), {}
    for tag in ("first", "second"):
        card, added = compose(Card({"tags": [tag]}, "", ""), Credit(), card, added)
        assert card.front_matter == f"{typed}tags:\n- {tag}\n---\n"
