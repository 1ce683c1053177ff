"""Count the shipped configs' parameters and FLOPs again, for the list of `swin-dense info`.

python tools/count_sizes.py [CONFIG ...]
"""

import json
import sys

from swin_dense.cli.info import SIZES_FILE
from swin_dense.config.files import load_config
from swin_dense.diagnostics.costs import count_costs, published_size, total_of
from swin_dense.shipped import shipped_configs


def main() -> None:
    sizes = json.loads(SIZES_FILE.read_bytes())
    for name in sys.argv[1:] or shipped_configs():
        cfg = load_config(name)
        width, height = published_size(cfg)
        total = total_of(count_costs(cfg, (width, height)))
        sizes[name] = [total.parameters, total.multiply_adds, f"{width}x{height}"]
    rows = (f'  "{name}": {json.dumps(sizes[name])}' for name in shipped_configs() if name in sizes)
    SIZES_FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
