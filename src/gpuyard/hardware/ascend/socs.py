"""Which SoC a chip is, and which build of CANN runs on it."""

import re

# The first that matches wins. Beside each, the SoC versions that CANN gives that family.
_VARIANTS = (
    ("950|910_95", "950"),  # 260 to 269
    ("910_93", "a3"),  # 250 to 259
    ("310B", "310b"),  # 240 to 249
    (r"910B\d|A2G\d", "910b"),  # 220 to 239; a plain 910B is of the first generation
    ("310P|I2", "310p"),  # 200 to 219
    ("910", "910"),  # 100 to 199
)


def soc_name(chip_name: str, model_number: str | None) -> str:
    """Return the SoC's name. Chips from the A3 on say "Ascend", and give their model apart."""
    if not chip_name.startswith("Ascend"):
        return f"Ascend{chip_name}"
    is_apart = model_number and model_number.isdecimal() and "_" not in chip_name
    return f"{chip_name}_{model_number}" if is_apart else chip_name


def cann_variant(chip_name: str, model_number: str | None) -> str | None:
    soc = soc_name(chip_name, model_number)
    if soc == chip_name == "Ascend910":
        return "a3"
    family = soc.removeprefix("Ascend").strip()
    return next((variant for pattern, variant in _VARIANTS if re.match(pattern, family)), None)
