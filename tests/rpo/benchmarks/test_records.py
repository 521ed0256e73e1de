import datetime

import pytest

import rpo
from rpo.benchmarks.movie.backend import Film
from rpo.benchmarks.records import read_csv, read_json_lines
from rpo.benchmarks.weather.backend import DailyRecord

TABLE = "location,date,latitude,longitude,temp_max\nNan,2020-01-02,18.78,100.77,-1.5\n"
EXPECTED = DailyRecord(
    location="Nan", date=datetime.date(2020, 1, 2), latitude=18.78, longitude=100.77, temp_max=-1.5
)


@pytest.fixture
def write_file(tmp_path):
    def write_file(text):
        (tmp_path / "data").write_text(text, encoding="utf-8")
        return tmp_path / "data"

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        *(
            TABLE.replace("temp_max", name)
            for name in ("Temp Max", "tempMax", "TEMP-MAX", "Max. Temperature (°C)", "TMAX")
        ),
        TABLE.replace("temp_max", "temperature_2m_max (°C)"),
        TABLE.replace("location,date,latitude,longitude", "City, Date, Lat, Lon"),
        *(TABLE.replace(",", delimiter) for delimiter in (";", "\t", "|", ", ")),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace("-1.5", '"\N{MINUS SIGN}1,5"'),
        f'Daily weather, by "location; 2020\n\n{TABLE},,,,\n',
        "\ufeffsep=;\r\n" + TABLE.replace(",", ";").replace("\n", "\r\n"),
        *(
            TABLE.replace("2020-01-02", date)
            for date in ("2020/1/2", "20200102", "2020-01-02 00:00:00")
        ),
        TABLE.replace("max\n", "max,temp_min,wind,temp_max_yesterday\n").replace("5\n", "5,NA,3,4"),
    ],
)
def test_csv_variants_give_the_same_record(write_file, text):
    assert read_csv(write_file(text), DailyRecord) == [EXPECTED]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("temp_max", "Temp Max (°F)", r"'Temp Max \(°F\)' but no temp_max \(in °C\)"),
        ("temp_max", "precipitaton", "'precipitaton' but no precipitation"),
        ("temp_max", "temp_max,temp_max", "temp_max more than once"),
        ("temp_max", "Temp Max,Max Temp", "temp_max more than once"),
        ("location", "site", "no header with the columns location and date.*'site,date"),
        ("-1.5", "-1,5", "line 2: it has more cells"),
        ("-1.5", "-9999", "line 2, temp_max: .*'?-9999"),
        ("2020-01-02", "02/01/2020", "line 2, date: write it as YYYY-MM-DD, got '02/01/2020'"),
        ("2020-01-02", "86400", "line 2, date: write it as YYYY-MM-DD"),
        ("Nan", "", "line 2, location: the value is missing"),
        ("temp_max\n", 'elevation\nA,2020-01-01,1,1,"1,234"\n', "line 2, elevation: .*thousands"),
        ("max\n", "max\nNan,2020-01-02,18.78,100.77,3\n", "two rows for Nan on 2020-01-02"),
    ],
)
def test_invalid_csv_error_names_the_cause(write_file, old, new, message):
    with pytest.raises(rpo.RpoError, match=message):
        rpo.load("weather", data=write_file(TABLE.replace(old, new)), tasks=1)


def test_json_keys_are_matched_like_columns(write_file):
    path = write_file('{"Title": "A", "year": 2001, "Director": "B", "cast": null, "href": "x"}')
    assert read_json_lines(path, Film) == [Film(title="A", year=2001, director="B")]
    with pytest.raises(rpo.RpoError, match="'directors' but no director"):
        read_json_lines(write_file('{"title": "A", "year": 2001, "directors": ["B"]}'), Film)
