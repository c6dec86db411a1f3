"""The process in which a stage's vLLM engine lives. `vllm_engine` starts it, and calls `Host`'s methods over a socket.

It has the engine's GPUs and an interpreter to itself, opens no port, and ends when its stage does, by whatever means.
"""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

from workers.sampling.sampler import FINISH_REASONS, Generation
from workers.stage.files import JsonObject


class Host:
    def start(self, arguments: dict[str, Any]) -> None:
        from vllm import LLM

        self._llm = LLM(**arguments)
        self._adapter: Any = None

    def load(self, name: str, folder: str) -> list[int]:
        """Sample with this adapter from now on. Returns the ids of the adapters that the engine then holds."""
        from vllm.lora.request import LoRARequest

        engine, old = self._llm.llm_engine, self._adapter
        # An id that was used before would keep its old weights.
        self._adapter = LoRARequest(name, old.lora_int_id + 1 if old else 1, folder)
        if old:
            engine.remove_lora(old.lora_int_id)
        engine.add_lora(self._adapter)
        return sorted(engine.list_loras())

    def replace_weights(self, path: str) -> list[str]:
        """Sample with the whole weights in this file from now on. Returns the names of the engine's that it lacks."""
        missed = self._llm.collective_rpc("receive_weights", args=(path,))
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("its prefix cache still holds what the last weights computed")
        return sorted({name for names in missed for name in names})

    def add(self, requests: dict[int, tuple[list[int], JsonObject]]) -> None:
        """Each has a prompt and the arguments of `SamplingParams`. They join the requests that are under way."""
        from vllm import SamplingParams
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind

        for number, (prompt, own) in requests.items():
            parameters = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY, **own)
            self._llm.llm_engine.add_request(str(number), tokens_input(prompt), parameters, lora_request=self._adapter)

    def step(self) -> dict[int, Generation]:
        """A token for each request. Returns those that have ended."""
        ended = {int(each.request_id): each.outputs[0] for each in self._llm.llm_engine.step() if each.finished}
        if others := {reply.finish_reason for reply in ended.values()}.difference(FINISH_REASONS):
            raise RuntimeError(f"it cut a reply short: its finish_reason is {others.pop()}")
        return {
            number: (
                list(reply.token_ids),
                [at[token].logprob for token, at in zip(reply.token_ids, reply.logprobs, strict=True)],
            )
            for number, reply in ended.items()
        }


def _serve(connection: Connection) -> None:
    """A message has a method and its calls, by number. An answer has a failure or None, and values by number."""
    host, sampling = Host(), set[int]()
    with suppress(EOFError, ConnectionError):
        while True:
            method, calls = connection.recv() if not sampling or connection.poll() else ("step", {})
            failure, values = None, dict[int, Any]()
            try:
                if method == "step":
                    values = host.step()
                elif method == "sample":
                    sampling.update(calls)
                    host.add(calls)
                else:
                    values = {number: getattr(host, method)(*arguments) for number, arguments in calls.items()}
            except Exception as error:
                traceback.print_exc()
                failure = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
                values = dict.fromkeys([*calls, *sampling])
            sampling -= values.keys()
            if values:
                connection.send((failure, values))


def _end_with_the_stage(shutdown_pipe: int) -> None:
    os.read(shutdown_pipe, 1)  # Returns when the stage writes to it, or dies.
    workers = psutil.Process().children(recursive=True)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                stop(worker)
        workers = psutil.wait_procs(workers, timeout=3)[1]
    os._exit(0)


if __name__ == "__main__":
    # These go to all the processes of a stage, which may still need the engine to finish its step.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    channel, shutdown_pipe = map(int, sys.argv[1:])
    os.set_inheritable(channel, False)
    threading.Thread(target=_end_with_the_stage, args=(shutdown_pipe,)).start()
    _serve(Connection(channel))
