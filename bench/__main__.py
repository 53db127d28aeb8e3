"""python -m bench [SUITE ...] [--device cuda] [--folder DIR] [--repeats N] [--size GB]"""

import argparse
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

import shardckpt
from bench.measure import Settings

SUITES = (
    "core",
    "wide",
    "background",
    "repeated",
    "long_runs",
    "checkpointer",
    "small",
    "data",
    "compression",
    "lora",
    "memory",
    "ranks",
    "release",
    "dcp",
    "scale",
    "trainer",
    "s3",
    "gcs",
    "azure",
    "listings",
    "latency",
    "node_local",
    "cuda",
)
SIZED = (
    "core, background, s3, gcs, azure, long_runs, ranks, release and dcp (1.5 by default), latency (0.4), "
    "wide (0.5), node_local (1) and cuda (14)"
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; core by default")
    parser.add_argument("--device", default="cpu", help="with cuda, the default is core, background and cuda")
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--size", type=float, metavar="GB", help=f"roughly, of the state in {SIZED}")
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"), help="where cuda and node_local write")
    parser.add_argument("--chart", type=Path, help="where core draws its chart")
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="the rows of wide to time, as a regular expression"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {min(unknown)}")
    if arguments.size is not None and not arguments.size > 0:
        parser.error("--size must be above 0")
    warnings.simplefilter("ignore")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    usual = ["core"] if arguments.device == "cpu" else ["core", "background", "cuda"]
    for name in arguments.suites or usual:
        print(f"\n## {name}", flush=True)
        with tempfile.TemporaryDirectory(dir=arguments.folder.resolve()) as folder:
            settings = Settings(
                Path(folder),
                arguments.device,
                arguments.repeats,
                arguments.chart,
                arguments.size,
                arguments.ram_disk,
                arguments.only,
            )
            import_module(f"bench.{name}").main(settings)
        shardckpt.release_buffers()


if __name__ == "__main__":
    main()
