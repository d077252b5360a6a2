"""Name each function that we hook whose signature or source differs from the recorded release's.

`--record RELEASE` stores the installed SGLang's digests, once its differences have been read.
"""

import argparse
import hashlib
import inspect
import json
from pathlib import Path

from sglang_ext import plugin
from sglang_ext.srt import compat
from sglang_ext.srt.compat import api, targets

RECORDS = Path(__file__).parents[1] / "test" / "hooked_sources"


def digests() -> dict[str, str]:
    """For each target, a digest of its parameters and one of its source."""
    plugin.prepare_platform()
    found = {}
    for target in sorted(api.FEATURE_HOOKS | targets.PLATFORM_HOOKS):
        function = inspect.unwrap(getattr(*plugin.locate(target)))
        parameters = inspect.signature(function).parameters.values()
        signature = [(p.name, p.kind.name, p.default is p.empty) for p in parameters]
        texts = str(signature), inspect.getsource(function)
        found[target] = " ".join(hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts)
    return found


def differences(release: str) -> list[str]:
    recorded, changed = json.loads((RECORDS / f"{release}.json").read_text()), []
    for target, digest in digests().items():
        if target not in recorded:
            changed.append(f"sglang.{target}: not recorded")
        elif digest != recorded[target]:
            part = "source" if digest.split()[0] == recorded[target].split()[0] else "signature"
            changed.append(f"sglang.{target}: its {part} differs")
    return changed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=compat.installed(), choices=compat.RELEASES)
    parser.add_argument("--record", metavar="RELEASE")
    args = parser.parse_args()
    if args.record:
        (RECORDS / f"{args.record}.json").write_text(json.dumps(digests(), indent=1) + "\n")
    elif changed := differences(args.against):
        raise SystemExit("\n".join(changed))


if __name__ == "__main__":
    main()
