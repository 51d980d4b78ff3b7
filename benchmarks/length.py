"""How time and memory grow with the audio: python -m benchmarks.length"""

from benchmarks.common import benchmark, clip, voxgate

MINUTES = {"2602": (6, 60), "2507": (3, 15, 30)}

if __name__ == "__main__":
    with benchmark(__doc__, *MINUTES, "files") as (work, parts, _):
        for part in parts:
            family = "2602" if part == "2602" else "2507"
            gguf = voxgate("convert", f"tiny-{family}", "-o", work, "--force").output.strip()
            capped = ["--max-tokens", 32] if family == "2507" else []
            voxgate("transcribe", gguf, clip(1, work), *capped)  # compiles the kernels
            if part == "files":
                jobs = {f"{count} files": [clip(11, work)] * count for count in (5, 50)}
            else:
                jobs = {f"{minutes} min": [clip(60 * minutes, work)] for minutes in MINUTES[part]}
            first = None
            for label, audio in jobs.items():
                run = voxgate("transcribe", gguf, *audio, *capped)
                first = first or run
                print(
                    f"tiny-{family}, {label}: {run.seconds:.0f} s ({run.seconds / first.seconds:.1f} times), "
                    f"{run.gigabytes:.3f} GB ({run.gigabytes / first.gigabytes:.2f} times)"
                )
