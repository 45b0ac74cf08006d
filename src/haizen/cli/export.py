"""The command `haizen export`."""

import argparse

from haizen.cli.compile import bundle_to_write
from haizen.core.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the endpoint")
    parser.add_argument("-o", "--output", metavar="NAME.haizen", help="(default: named after the endpoint)")
    parser.add_argument("--module", metavar="MODULE", help="which of a handler's, as the log names it")
    parser.add_argument(
        "--keep-samples", action="store_true", help="let it hold the live inputs that its build has kept"
    )


def run(arguments: argparse.Namespace) -> int:
    from haizen.compiler.autotune.build_cache import last_in_use
    from haizen.compiler.report import render_report
    from haizen.core.strict import hint
    from haizen.host.files import home_folder
    from haizen.host.log import log
    from haizen.runtime.bundles.archive import write_archive
    from haizen.runtime.bundles.manifest import is_intact, read_manifest

    name, module = arguments.name, arguments.module
    builds = {subject: folder for subject, folder in last_in_use(name).items() if is_intact(folder)}
    if not builds:
        raise SetupError(f"no server has learnt a build for {name!r} under {home_folder()}")
    if module is None and len(builds) > 1:
        raise SetupError(f"{name} has several modules; choose one with --module: {', '.join(builds)}")
    if module is not None and module not in builds:
        raise SetupError(f"{name} has no build of {module!r}; {hint(module, builds, 'modules')}")
    folder = builds[next(iter(builds)) if module is None else module]
    output, manifest = bundle_to_write(arguments.output, name.replace("/", "-")), read_manifest(folder)
    print(render_report(write_archive(folder, manifest, output, arguments.keep_samples)), flush=True)
    log.info(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")
    return 0
