import io
import json
import tarfile

import pandas as pd
import pytest
from PIL import Image

from genecis_study import InputError
from genecis_study.files.pictures import open_picture
from genecis_study.mining.corpus import read_captions, read_corpus

ROWS = [["007", "NA"], ["1e5", 'a "big" dog, wet; café'], ["b.jpg", "null"]]
CSV = 'image,caption\n007,NA\n1e5,"a ""big"" dog, wet; café"\nb.jpg,null\n'
SEMICOLONS = 'Image;Caption \n007;NA\n1e5;"a ""big"" dog, wet; café"\nb.jpg;null\n'
RECORDS = [{"image": image, "caption": caption} for image, caption in ROWS]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_captions(tmp_path / name, **options).to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "Captions\n\n" + CSV.replace("NA\n", "NA\n\n,\n")),
        ("a.csv", "Captions,\n" + CSV),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.csv", "My photos, 2026\n" + SEMICOLONS),
        ("a.csv", CSV.replace("\n", ",,\n")),
        ("a.csv", CSV.replace("b.jpg", "image,caption\nb.jpg")),
        ("a.txt", CSV),
        ("a.tsv", "image\tcaption\n" + "".join(f"{image}\t{caption}\n" for image, caption in ROWS)),
        ("a.tsv", SEMICOLONS.replace(";", "\t").replace("wet\t", "wet;")),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS)),
    ],
)
def test_every_way_to_save_a_table_gives_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_parquet_with_lists_of_captions(tmp_path):
    pd.DataFrame({"file_name": ["a", "b"], "captions": [["x", "y"], ["z"]]}).to_parquet(tmp_path / "a.parquet")
    assert read_captions(tmp_path / "a.parquet").to_numpy().tolist() == [["a", "x"], ["a", "y"], ["b", "z"]]


def test_coco_captions(tmp_path):
    coco = {"images": [{"id": 7, "file_name": "a.jpg"}], "annotations": [{"id": 1, "image_id": 7, "caption": "x"}]}
    assert read(tmp_path, "a.json", json.dumps(coco)) == [["a.jpg", "x"]]


def test_flickr_tokens(tmp_path):
    assert read(tmp_path, "a.token.txt", 'a.jpg#0\t" x\na.jpg#1\ttext\n') == [["a.jpg", '" x'], ["a.jpg", "text"]]


@pytest.mark.parametrize(
    "content",
    [
        'Exported today\n\na.jpg#0\tx "y"\nb.jpg#0\tz\n',
        '"a.jpg#0"\t"x ""y"""\n"b.jpg#0"\t"z"\n',
        'a.jpg#0 \tx "y"\t\nb.jpg#0\tz\t\n',
        'x "y"\ta.jpg\nz\tb.jpg\n',
        'a.jpg,"x ""y"""\nb.jpg,z\n',
    ],
)
def test_a_headerless_file_as_spreadsheets_save_it(tmp_path, content):
    assert read(tmp_path, "a.txt", content) == [["a.jpg", 'x "y"'], ["b.jpg", "z"]]


def test_every_line_of_conceptual_captions_is_one_caption(tmp_path):
    captions = ['" a dog', "text", 'a cat "', '"quoted"', "a\u2028b"]
    content = "".join(f"{caption}\thttp://example.org/{number}.jpg\n" for number, caption in enumerate(captions))
    assert [row[1] for row in read(tmp_path, "a.tsv", content)] == captions


@pytest.mark.parametrize("lines", [["a dog, wet", "", "text", " padded "], ["saved as dog.jpg, on a desk", "a cat"]])
def test_a_text_file_is_one_caption_a_line(tmp_path, lines):
    assert [row[1] for row in read(tmp_path, "a.txt", "\n".join(lines) + "\n")] == lines


def test_a_column_can_be_chosen(tmp_path):
    assert read(tmp_path, "a.csv", "pic,caption,text\na,b,c\n", caption_column="text", image_column="Pic") == [
        ["a", "c"]
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "image,caption,text\na,b,c\n", "'caption' and 'text'.*--caption-column"),
        ("a.csv", "image,words\na,b\n", "no caption column; it has image, words"),
        ("a.csv", "image,caption\na,a dog, wet\n", "line 2: 3 cells"),
        ("a.csv", 'image,caption\na,"a dog\nb,a cat\n', "line 3"),
        ("a.csv", CSV.encode("cp1252"), "not UTF-8 text .line 3"),
        ("a.csv", CSV.encode("utf-16-le").replace(b"\xe9", b"e"), "not UTF-8"),
        ("a.csv", "", "no captions"),
        ("a.jsonl", '{"caption": "a"}\n{oops', "line 2"),
        ("a.json", "[1, 2]", "neither a list of objects"),
        ("a.parquet", "oops", "Parquet"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, name, content)


def test_captions_without_a_photo_are_left_out_and_counted(album, capsys):
    (album / "captions.csv").write_text("image,caption\n0.png,a\n1,b\ngone.png,c\ngone.png,d\n")
    assert read_corpus(album).captions["caption"].tolist() == ["a", "b"]
    assert "2 captions whose photo is missing: gone.png" in capsys.readouterr().err


def write_shard(path, members):
    with tarfile.open(path, "w") as shard:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            shard.addfile(info, io.BytesIO(data))


def test_shards_give_what_is_there_and_count_the_rest(tmp_path, capsys):
    photo = io.BytesIO()
    Image.new("RGB", (5, 3), "red").save(photo, "png")
    png = photo.getvalue()
    write_shard(tmp_path / "0.tar", {"001.png": png, "001.txt": b"one", "001.json": b"{}", "005.png": png})
    write_shard(tmp_path / "1.tar", {})
    write_shard(tmp_path / "2.tar", {"009.txt": b"nine", "009.png": png, "010.txt": b"ten", "010.png": png * 999})
    (tmp_path / "2.tar").write_bytes((tmp_path / "2.tar").read_bytes()[:9000])
    corpus = read_corpus(tmp_path)
    assert corpus.captions.to_numpy().tolist() == [["001", "one"], ["009", "nine"]]
    assert open_picture(corpus.pictures["009"]).getpixel((4, 2)) == (255, 0, 0)
    report = capsys.readouterr().err
    assert all(f"{what}: 1" in report for what in ["empty shards", "without text", "without a photo", "cut short"])


def test_real_corpora(real_data, capsys):
    assert len(read_captions(real_data / "cc3m")) == 15_833
    corpus = read_corpus(real_data / "flickr8k" / "Flickr8k.token.txt")
    assert len(corpus.pictures) == 6999 and "Left out 5 captions" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", ",;")
def test_conceptual_captions_saved_as_csv(tmp_path, delimiter):
    text = '"a ""big"" dog, wet",https://example.org/1.jpg\r\na cat,https://example.org/2\r\n'
    (tmp_path / "a.csv").write_text(text.replace(",h", f"{delimiter}h"))
    rows = [["https://example.org/1.jpg", 'a "big" dog, wet'], ["https://example.org/2", "a cat"]]
    assert read_captions(tmp_path / "a.csv").to_numpy().tolist() == rows
