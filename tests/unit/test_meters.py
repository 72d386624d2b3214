from broker.meters import Meter


def test_a_meter_follows_a_steady_rate_and_then_rests():
    counts = [0, 500]
    meter = Meter(lambda: tuple(counts))
    for second in range(1, 6):
        counts[:] = counts[0] + 100, counts[1] - 10
        assert meter.rates(second) == [100, -10]
        assert meter.sample(second)
    assert [meter.sample(second) for second in (6, 7, 8)] == [True, True, False]
    assert meter.rates(9) == [0, 0]
    counts[0] += 7
    assert meter.rates(1000) == [7, 0]  # The rest before it does not dilute it.
