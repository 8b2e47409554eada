"""Data-parallel training with jax.distributed. Local processes on loopback stand in for hosts.

On a cluster, call `jax.distributed.initialize()` and then `train` on every host. Each loads only
the rows that its devices hold, and `batch` is a dict of global arrays.
"""

import argparse
import functools
import socket
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shmloader


def write_data(folder, rows):
    x = np.random.default_rng(0).standard_normal((3, rows), np.float32)
    table = pa.table({"a": x[0], "b": x[1], "c": x[2], "y": x[0] - 2 * x[1] + x[2] / 2})
    pq.write_table(table, f"{folder}/train.parquet", row_group_size=1024)


def train(folder, epochs):
    import jax
    import jax.numpy as jnp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    @jax.jit
    def train_step(weights, batch):
        def loss(weights):
            return jnp.mean((batch["x"] @ weights - batch["y"]) ** 2)

        value, grad = jax.value_and_grad(loss)(weights)
        return weights - 0.01 * grad, value

    by_rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    columns = {"x": ["a", "b", "c"], "y": "y"}
    spec = shmloader.Spec(folder, 240, columns=columns, shuffle=True, remainder="drop")
    weights = np.zeros(3, np.float32)
    with shmloader.Client(spec, device=by_rows) as client:
        client.check_ranks()  # Raises on every host if one has other files, settings or position.
        for epoch in range(client.epoch, epochs):
            client.reset(epoch)
            for batch in client:
                weights, loss = train_step(weights, batch)
                loss = float(loss)
            if jax.process_index() == 0:
                print(f"epoch {epoch}: loss {loss:.4f} on {jax.device_count()} devices")
        print(f"host {jax.process_index()} loaded {client.stats()['rows']} rows")


def join_on_loopback(port, hosts, host):
    import jax
    from jaxlib import _jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # JAX has no setting for where CPU collectives listen, and would use the host name's address.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        hosts,
        host,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=2, choices=range(1, 7))
    parser.add_argument("--rows", type=int, default=24_000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--join", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.join:
        folder, port, host = options.join
        join_on_loopback(port, options.hosts, int(host))
        return train(folder, options.epochs)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        write_data(folder, options.rows)
        command = [sys.executable, *sys.argv, "--join", folder, str(port)]
        hosts = [subprocess.Popen([*command, str(host)]) for host in range(options.hosts)]
        return max(abs(process.wait()) for process in hosts)


if __name__ == "__main__":
    sys.exit(main())
