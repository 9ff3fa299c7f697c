from kvkeep.policy.wear import DAY, Allowance


def test_under_overload_the_limit_is_spent_on_the_likeliest_entries():
    allowance, written = Allowance(1000), {0.0: 0, 0.05: 0, 0.5: 0}
    for step in range(20_000):  # ten days, at six times the limit
        allowance.advance(step * DAY / 2000)
        for standing in written:
            if step % (1 if standing == 0.5 else 8) == 0 and allowance.admits(2, standing):
                allowance.spent += 2
                written[standing] += 2
    assert 10_000 <= sum(written.values()) <= 11_000
    assert written[0.0] == 5000 > 4 * written[0.5]
    assert allowance.binding
    allowance.advance(12 * DAY)
    assert not allowance.binding
    assert allowance.spent == 0
