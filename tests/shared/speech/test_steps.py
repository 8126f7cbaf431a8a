from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from shared.speech.steps import StepsRunner

TREES = st.recursive(st.integers(0, 99), lambda trees: st.lists(trees, max_size=3), max_leaves=12)


def doubled(tree):
    """Each number is a task, and each list runs its items together."""
    if isinstance(tree, list):
        return (yield [doubled(item) for item in tree])
    return (yield SimpleNamespace(id=object(), number=tree))


def expected(tree):
    return list(map(expected, tree)) if isinstance(tree, list) else 2 * tree


@given(TREES, st.booleans(), st.randoms(use_true_random=False))
def test_results_keep_their_places_in_whatever_order_tasks_end(tree, parallel, random):
    runner = StepsRunner(doubled(tree), parallel=parallel)
    tasks = runner.start()
    while tasks:
        assert not runner.done and (parallel or len(tasks) == 1)
        task = tasks.pop(random.randrange(len(tasks)))
        tasks += runner.resume(task, 2 * task.number)
    assert runner.done and runner.result == expected(tree)
