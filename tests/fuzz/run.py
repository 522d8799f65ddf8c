"""The differential fuzzer, for long runs.

python tests/fuzz/run.py --programs 20000 --seed 1 --keep-going --shrink
python tests/fuzz/run.py --replay FOLDER
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from fuzz.command import main

    sys.exit(main())
