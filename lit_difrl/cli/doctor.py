"""`lit-difrl doctor`: check this machine, and whether a run would fit in it."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict

from lit_difrl.bounds import Positive
from lit_difrl.display.tables import print_table
from lit_difrl.display.text import printable
from lit_difrl.doctor.checks import Check, run_checks
from lit_difrl.errors import UserError, require_bounds


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "lit-difrl doctor",
        "%(prog)s [--config CONFIG ...] [--dotted.key VALUE] [--json]",
        "Check the libraries, the devices, each fast path, a collective and the sandbox. With the "
        "configs and options of fit, also plan that run's memory. Paste it into a bug report.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--json", action="store_true", help="Print one JSON object.")
    add("--gpu_gb", type=float, help="Plan for GPUs of this many GiB, and not for those here.")
    add("--host_gb", type=float, help="Plan for hosts of this many GiB, and not for this one.")
    args, settings = parser.parse_known_args(argv)
    sizes = {"--gpu_gb": args.gpu_gb, "--host_gb": args.host_gb}
    require_bounds("doctor", dict.fromkeys(sizes, Positive), sizes)
    if any(sizes.values()) and not settings:
        raise UserError("doctor: --gpu_gb and --host_gb need a --config to plan for")
    checks, plan = [], {}
    if settings:
        from lit_difrl.cli.planning import planned  # Lightning is slow to import

        verdict = planned(settings, args.gpu_gb, args.host_gb)
        checks, plan = [Check("memory", verdict.fits, verdict.sentence)], verdict.plan.phases

    done = []
    for group in run_checks(), checks:
        for check in group:
            done.append(check)
            if not args.json:
                mark = "ok" if check.ok else "FAILED"
                print(f"{mark:8}{check.name:25}{printable(check.detail)}", flush=True)
    ok = all(check.ok for check in done)
    if args.json:
        memory = {"memory": plan} if plan else {}
        print(json.dumps({"ok": ok, "checks": list(map(asdict, done)), **memory}))
    elif plan:
        _print_plan(plan)
    if not ok:
        raise SystemExit(1)


def _print_plan(phases: dict[str, dict[str, float]]) -> None:
    parts = dict.fromkeys(part for parts in phases.values() for part in parts if parts[part])
    rows = {part: [parts.get(part, 0.0) for parts in phases.values()] for part in parts}
    rows["total"] = [sum(parts.values()) for parts in phases.values()]
    cells = [[part, *(f"{size / 2**30:.1f}" for size in row)] for part, row in rows.items()]
    print_table("GiB a device", ["part", *phases], cells)
