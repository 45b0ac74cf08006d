"""The process that runs a batch job's Ray Data pipeline."""

import marshal
import socket
import threading
from collections.abc import Iterator
from typing import Any

import msgspec

from haizen.core.version import __version__
from haizen.deploy.ray import messages
from haizen.deploy.ray.artifacts import chunks_of
from haizen.deploy.ray.joining import actor_options, describe_error, nodes_that_work, run_joined
from haizen.host.quiet import debugging
from haizen.runtime import framing


def _run(connection: socket.socket) -> None:
    frames = framing.read_frames(connection.makefile("rb"))
    if given := next(frames, None):
        flow = msgspec.json.decode(given, type=messages.Flow)
        threading.Thread(target=_tell, args=(connection, flow), daemon=True).start()
        # This blocks until the front disconnects, which ends the process even if the pipeline is running.
        next(frames, None)


def _tell(connection: socket.socket, flow: messages.Flow) -> None:
    try:
        for message in _messages(flow):
            connection.sendall(framing.frame(message))
    except Exception as error:
        connection.sendall(framing.frame((messages.FAILED, describe_error(error))))
        if debugging():
            raise


def _messages(flow: messages.Flow) -> Iterator[tuple[str, Any]]:
    import ray

    from haizen.deploy.ray.stages import Answering, Feed

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = debugging()
    # The feed sends more blocks only as answers return, so no stage may hold one back to merge it.
    context.target_max_block_size = 1
    workers = flow.workers or max(nodes_that_work(), 1)
    yield messages.COUNT, workers

    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    blocks = ray.data.read_datasource(
        Feed(flow.feed),
        override_num_blocks=1,
        num_cpus=0,
        label_selector=here,
        ray_remote_args={"max_retries": 0},
    )
    chunks = list(map(ray.put, chunks_of(flow.artifact)))
    answered = blocks.map_batches(
        Answering,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=workers),
        fn_constructor_args=(__version__, msgspec.json.encode(flow), chunks),
        **actor_options(flow.resources),
    )
    for bundle in answered.iter_internal_ref_bundles():
        for table in ray.get(bundle.block_refs):
            yield from (marshal.loads(each) for each in table["block"].to_pylist())


if __name__ == "__main__":
    run_joined(_run)
