import pytest

import rpo


@pytest.fixture
def load_table(tmp_path):
    def load_table(column, location="Oslo"):
        rows = [f'"{location}",2020-01-{day:02},59.9,10.7,{day}' for day in range(1, 31)]
        path = tmp_path / "weather.csv"
        path.write_text("\n".join([f"location,date,latitude,longitude,{column}", *rows]))
        return rpo.load("weather", data=path, tasks=2)

    return load_table


@pytest.mark.parametrize(
    ("column", "expected"), [("PRECIPITATION", "rain"), ("Temp Max", "temp"), ("temp_min", "temp")]
)
def test_tools_match_the_columns(load_table, column, expected):
    names = " ".join(action.name for action in load_table(column).actions)
    assert [word for word in ("temp", "rain", "snow", "air", "elev") if word in names] == [expected]


def test_location_may_contain_a_comma(load_table):
    assert "Oslo, Norway" in load_table("precipitation", "Oslo, Norway").tasks[0].goal


def test_dates_and_coordinates_are_checked(load_table, run_actions):
    benchmark = load_table("precipitation")
    setup = {"current_date": "2020-01-09", "current_location": "Oslo"}
    expected_by_action = {
        'get_historical_rain(59.9, 10.7, "2020-01-07", "2020-01-08")': '"rain_sum": [7.0, 8.0]',
        'get_historical_rain(59.9, 10.7, "2020-01-07", "2020-01-09")': "History ends",
        'get_rain_forecast(59.9, 10.7, "2020-01-09", "2020-01-10")': "A forecast starts",
        'get_rain_forecast(59.9, 10.7, "2020-01-10", "2020-02-10")': "30 days",
        'get_current_rain(0, 0, "2020-01-09")': "no weather station",
    }
    for action, expected in expected_by_action.items():
        (observation,), _ = run_actions(benchmark, benchmark.tasks[0]._replace(setup=setup), action)
        assert expected in observation
