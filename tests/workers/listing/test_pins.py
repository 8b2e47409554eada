"""What a state says of its tables' versions, where they do not all fit."""

import json

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from shmloader import Client, Mix, Spec, StateError


@pytest.mark.usefixtures("table_libraries")
def test_a_state_of_many_tables_names_the_versions_that_fit_its_size(tmp_path):
    rows = pa.table({"id": range(10)})
    write_deltalake(tmp_path, rows)
    spec = Spec(Mix([tmp_path] * 16, [1] * 16), 16, steps_per_epoch=1)
    with Client(spec, output="numpy") as client:
        state = client.state_dict()
    assert len(json.dumps(state)) < 1024
    write_deltalake(tmp_path, rows, mode="append")
    with (
        Client(spec, output="numpy") as client,
        pytest.raises(StateError, match=r"needs version=0 for source 0, .* and others"),
    ):
        client.load_state_dict(state)
