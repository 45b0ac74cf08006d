"""The command `haizen jobs`."""

import argparse

from haizen.cli.remote import Json, add_server_arguments, client_for, moment, printable, show, table
from haizen.core.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        choices=("list", "cancel", "resume", "delete"),
        nargs="?",
        default="list",
        help="(default: list)",
    )
    parser.add_argument("id", nargs="?", metavar="ID", help="the job, as the list shows it")
    add_server_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    client, action = client_for(arguments), arguments.action
    if action == "list":
        jobs = [client.job(arguments.id)] if arguments.id else client.jobs()
        return show(arguments, jobs, lambda: jobs_table(jobs))
    if not arguments.id:
        raise SetupError(f"name the job, as in: haizen jobs {action} ID")
    job = getattr(client, f"{action}_job")(arguments.id)
    return show(
        arguments, job, lambda: f"{job['id']} is deleted" if action == "delete" else jobs_table([job])
    )


def jobs_table(jobs: list[Json]) -> str:
    if not jobs:
        return "There is no job; `haizen batch --on-server` starts one."
    rows = (
        (
            job["id"],
            job["name"],
            job["state"],
            f"{job['done']:,}" + (f" of {job['total']:,}" if job["total"] else ""),
            job["failed"],
            moment(job["created"]),
            job["output"],
        )
        for job in jobs
    )
    notices = [
        f"{job['id']}: " + ", ".join(f"{kind}: {count:,}" for kind, count in job["notices"].items())
        for job in jobs
        if job.get("notices")
    ]
    errors = [printable(f"{job['id']}: {job['error']}") for job in jobs if job["error"]]
    return "\n".join(
        [table(("ID", "MODEL", "STATE", "RECORDS", "BAD", "CREATED", "OUTPUT"), rows), *notices, *errors]
    )
