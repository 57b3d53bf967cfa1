"""Executables for PATH that run the real commands in forks of a process that has imported fairseq.

A script that calls ten of them saves most of a minute.
"""

import sys
from contextlib import contextmanager
from multiprocessing.connection import Client, Listener
from threading import Thread

from commands import FORKSERVER, run_entry_point

COMMAND_MODULES = {
    "fairseq-train": "fairseq_cli.train",
    "fairseq-generate": "fairseq_cli.generate",
    "selfkd": "selfkd_plugin.__main__",
}
CLIENT_TEMPLATE = """#!{python} -S
import os, sys
from multiprocessing.connection import Client
module, arguments = {module!r}, sys.argv[1:]
if not module:  # invoked as `python -u -m MODULE`
    _, _, module, *arguments = arguments
    module = module.replace("selfkd_plugin", "selfkd_plugin.__main__")
with Client({address!r}) as server:
    server.send((module, arguments, os.getcwd(), os.getpid()))
    status, output = server.recv()
sys.stdout.buffer.write(output)
sys.exit(status)
"""


def _handle_request(connection, directory):
    with connection:
        module, arguments, cwd, client_pid = connection.recv()
        log_path = directory / f"{client_pid}.log"
        process_args = module, arguments, log_path, f"import os; os.chdir({cwd!r})"
        process = FORKSERVER.Process(target=run_entry_point, args=process_args)
        process.start()
        process.join()
        connection.send((process.exitcode, log_path.read_bytes()))


@contextmanager
def serve_forked_programs(directory):
    """Write the executables to `directory`, with `python-m`, which replaces `python -u -m`."""
    is_running = True

    def accept_connections():
        while (connection := listener.accept()) and is_running:
            Thread(target=_handle_request, args=(connection, directory), daemon=True).start()

    with Listener() as listener:
        for name, module in {**COMMAND_MODULES, "python-m": ""}.items():
            source = CLIENT_TEMPLATE.format(
                python=sys.executable, module=module, address=listener.address
            )
            (directory / name).write_text(source)
            (directory / name).chmod(0o755)
        (thread := Thread(target=accept_connections, daemon=True)).start()
        yield directory
        is_running = False
        Client(listener.address).close()
        thread.join()
