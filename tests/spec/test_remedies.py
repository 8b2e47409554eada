"""Mistakes that a newcomer makes are answered with what to write instead."""

import pytest

from shmloader import Client, Image, Pack, Spec, SpecError, Subset


def test_tokens_that_a_transform_would_make_are_answered_with_prepare(shards):
    with pytest.raises(SpecError, match=r'"tokens" is not in.*make it with prepare='):
        Client(Spec(shards, 2, pack=Pack("tokens", 8)), output="numpy", workers=1)


def test_an_image_in_a_list_of_columns_is_answered_with_a_dict():
    with pytest.raises(SpecError, match=r'columns=\{"name"'):
        Spec("data", 2, columns=[Image("image", 32), "label"])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"filter": [("id", "<", 0)]}, "no row passes the filter"),
        ({"subset": Subset(0, 1e-12)}, "; give the subset a larger part"),
        (
            {"subset": Subset(0.5, 0.5, "id"), "prepare": lambda table: table},
            "no row passes the split Subset(0.5, 0.5, by='id') and prepare;",
        ),
        ({"remainder": "drop"}, "the source's rows do not fill one"),
        ({"remainder": "drop", "filter": [("id", "<", 9)]}, "the rows that pass the filter do not"),
    ],
)
def test_an_empty_epoch_is_told_with_the_step_that_emptied_it(shards, caplog, fields, cause):
    with Client(Spec(shards, 2000, **fields), output="numpy", workers=1) as client:
        assert len(client) == 0
    assert cause in caplog.text
