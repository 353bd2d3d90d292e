import doctest
import os
import shutil
import subprocess
import sys

import manual
import pytest
from footage import ffmpeg

import raydata

PAGE = manual.ROOT / "docs/derived-columns.md"
MODELS = manual.ROOT / ".models"
FOOTAGE = {
    "climbing": "abseiling_k400.mp4",
    "cooking": "flipping_a_pancake.mkv",
    "basketball": "v_Basketball_g01_c01.avi",
}


def cut(public, folder, label, number, name=None, filters="null"):
    path = folder / "footage" / label / f"{name or number}.mp4"
    path.parent.mkdir(parents=True, exist_ok=True)
    chain = f"trim=start_frame={12 * number},setpts=PTS-STARTPTS,scale=160:120,{filters}"
    source = public / "video" / FOOTAGE[label]
    ffmpeg("-i", source, "-an", "-vf", chain, "-frames:v", "12", "-preset", "ultrafast", path)


@pytest.mark.slow
def test_the_guide_runs_on_real_footage(public, tmp_path):
    if not (MODELS / "resnet18.a1_in1k").exists():
        pytest.skip("tests/download_models.py has not been run")
    for label in FOOTAGE:
        for number in range(3):
            cut(public, tmp_path, label, number)
    cut(public, tmp_path, "cooking", 4, "black", "lutyuv=y=16:u=128:v=128")
    cut(public, tmp_path, "climbing", 4, "frozen", "trim=end_frame=1,loop=20:1,setpts=N/25/TB")
    shutil.copy(tmp_path / "footage/cooking/0.mp4", tmp_path / "footage/cooking/copy.mp4")
    blocks = manual.blocks_of(PAGE)
    for block in filter(lambda block: block.file_name, blocks):
        text = block.text.replace("hf-hub:timm/", f"local-dir:{MODELS}/")
        (tmp_path / block.file_name).write_text(text)

    # Ray's part is tested elsewhere, and would take most of the time.
    program = (tmp_path / "train.py").read_text().replace('footage")', 'footage", num_actors=0)')
    again = "\nprint('second run')\nraydata.ingest('footage.yaml', 'stores/footage', num_actors=0)"
    for number in range(5, 8):
        cut(public, tmp_path / "new", "cooking", number)
    later = (
        "\nprint('third run')\nimport glob, shutil"
        "\nfor path in glob.glob('new/footage/*/*'): shutil.move(path, 'footage/cooking')"
        "\nraydata.ingest('footage.yaml', 'stores/footage', num_actors=0)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program + again + later],
        cwd=tmp_path,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    first, _, rest = done.stdout.partition("second run\n")
    second, _, third = rest.partition("third run\n")
    shown = next(block.text for block in blocks if block.language == "output")
    assert doctest.OutputChecker().check_output(f"...{shown}", first, doctest.ELLIPSIS), first
    assert second.count("derived for 0 videos") == 3
    assert third.count("derived for 3 videos") == 3
    assert "embedding: derived for 3 videos, and reused for 9" in third
    paths = raydata.open(tmp_path / "stores/footage").samples()["path"].to_pylist()
    assert len(paths) == 12 and not any("black" in path or "frozen" in path for path in paths)
