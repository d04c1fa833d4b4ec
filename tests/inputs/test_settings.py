import pytest

from gpuyard import InvalidInput
from gpuyard.inputs.settings import load_settings


def test_flag_then_variable_then_file(tmp_path, monkeypatch):
    text = 'simulate = "mixed"\r\npolicy = "spread"\r\nkeep_ended = 3\r\n'
    (tmp_path / "c.toml").write_text(text, encoding="utf-8-sig")
    monkeypatch.setenv("GPUYARD_KEEP_ENDED", "5")
    monkeypatch.setenv("GPUYARD_SIMULATE", "mi300x")
    monkeypatch.setenv("GPUYARD_FILTERS", "no-display, no-outside-work")
    settings = load_settings("c.toml", simulate="dgx-h100")
    assert (settings.simulate, settings.keep_ended, settings.policy) == ("dgx-h100", 5, "spread")
    assert settings.filters == ("no-display", "no-outside-work")


def test_the_users_file_is_found_and_chooses_the_steps(cli, tmp_path):
    del cli.env["GPUYARD_CONFIG"]
    cli.env |= {"XDG_CONFIG_HOME": str(tmp_path), "GPUYARD_SIMULATE": "pcie-pairs"}
    assert cli.granted("--gpus", "2") == ["0", "2"]
    (tmp_path / "gpuyard").mkdir()
    (tmp_path / "gpuyard/config.toml").write_text('bind = "score"')
    assert cli.granted("--gpus", "2") == ["0", "1"]
    (tmp_path / "gpuyard/config.toml").write_text('scores = ["larges"]')
    assert "Did you mean 'largest'" in cli("run", "--", "true", status=2).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('\npolcy = "spread"', "c.toml:2: polcy: unknown field\nDid you mean 'policy'"),
        ("keep_ended = -1", "c.toml:1: keep_ended: -1 is not possible"),
        ("grace_seconds = true", "c.toml:1: grace_seconds"),
        ("\n\npolicy = spread", "c.toml:3: not valid TOML"),
        ("a = " + "[" * 9999, "nested more than 64"),
        (
            '[vendors.amd]\nruntime = "amd"\n\n[vendors."nvidia"]\nruntime = "a b"',
            "c.toml:5: vendors.nvidia.runtime",
        ),
        ('vendors.amd.runtime = "amd"\nvendors.nvidia.runtime = "a b"', "c.toml:2: vendors.nvidia"),
    ],
    ids=["misspelt", "impossible", "type", "syntax", "deep", "repeated key", "dotted key"],
)
def test_a_mistake_in_the_file_is_reported(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(InvalidInput, match=message):
        load_settings("c.toml")


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("GPUYARD_POLICY", "tight")
    with pytest.raises(InvalidInput, match="GPUYARD_POLICY: 'tight'"):
        load_settings()


def test_a_setting_of_the_queue_before_backfill_is_named_with_the_step_to_take(tmp_path):
    (path := tmp_path / "config.toml").write_text('policy = "spread"\nmax_passes = 3\n')
    with pytest.raises(InvalidInput, match=r"2: max_passes: is gone") as caught:
        load_settings(path)
    assert caught.value.remedy == "Delete that line."
