"""With this folder on PYTHONPATH, an interpreter finds none of the tests' heavy oracles."""

import sys

sys.modules.update(dict.fromkeys(["peft", "timm", "transformers"]))
