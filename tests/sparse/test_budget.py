"""How a layer's blocks are shared out, on heads whose costs a test sets."""

import pytest
import torch
from attention_router.kernels.call import Sparsity
from attention_router.kernels.sparse import budget
from attention_router.kernels.sparse.budget import Budget, Terms, shares_by_slice, thresholds_for
from support import calls

BLOCKS = 20_000
COSTS = 2 ** ((torch.arange(budget.LEVELS) - budget.LEVEL_OF_ONE).double() / 4)


def head(needs):
    """Its costs fall e-fold over each `needs` of its blocks, and add up to 1."""
    costs = (-torch.arange(BLOCKS).double() / (needs * BLOCKS)).softmax(0)
    levels = (costs.log2() * 4 + budget.LEVEL_OF_ONE).round().clamp_min(0).long()
    return levels.bincount(minlength=budget.LEVELS)


def spend(*items, sizes=None, gains=None, error=0.06, most=0.9):
    """Returns each head's share and error, and the forecast."""
    counts = torch.stack([torch.stack([head(x) for x in item]) for item in items])
    ones = torch.ones(counts.shape[:2], dtype=torch.float64)
    sizes, gains = (ones if x is None else ones * torch.tensor(x) for x in (sizes, gains))
    run = Budget(Terms(ones[:, :1] * error, ones[:, :1] * 3 * error, gains, ones), {})
    sparsity = Sparsity(most, "", run if error else None)
    thresholds = thresholds_for(counts, sizes, BLOCKS * counts.shape[1], sparsity)
    skipped = counts * (thresholds[..., None] - torch.arange(budget.LEVELS)).clamp(0, 1)
    errors = (skipped * COSTS).sum(2).sqrt() * gains
    return 1 - skipped.sum(2) / BLOCKS, errors, run.forecast() if error else None


def test_a_head_that_needs_thirty_times_the_keys_gets_them_and_the_others_do_not():
    shares, errors, forecast = spend([0.003] * 11 + [0.09])
    alone, _, _ = spend([0.003] * 12)
    assert errors.square().mean().sqrt() == pytest.approx(0.06, rel=0.01) and errors.max() < 0.181
    assert shares[0, -1] > 12 * shares[0, 0] and shares[0, 0] < 1.25 * alone[0, 0]
    assert forecast.shares.item() == pytest.approx(shares.mean().item(), rel=0.01)


@pytest.mark.parametrize("size", [1e-3, 1e-25, 0, torch.nan])
def test_a_quiet_head_stays_within_its_own_bound_at_no_cost_to_the_others(size):
    shares, errors, _ = spend([0.01] * 4, sizes=[size, 1, 1, 1])
    assert errors[0, 0] == pytest.approx(0.18, rel=0.01)
    assert shares[0, 1:].mean() == pytest.approx(spend([0.01] * 3)[0].mean().item(), rel=0.01)


def test_a_head_whose_forecast_was_too_low_gets_more_blocks():
    shares, errors, _ = spend([0.01] * 4, gains=[10, 1, 1, 1])
    assert shares[0, 0] > 1.5 * shares[0, 1] and errors.max() < 0.08
    assert shares[0, 1] == pytest.approx(spend([0.01] * 4)[0].mean().item(), rel=0.05)


def test_an_item_s_blocks_do_not_depend_on_another_item():
    together, alone = spend([0.003, 0.05], [0.4, 1.0]), spend([0.003, 0.05])
    assert torch.equal(together[0][0], alone[0][0])


def test_an_item_that_needs_more_than_saves_time_skips_all_that_it_can():
    shares, _, forecast = spend([0.003, 0.01], [0.4, 1.0], most=0.5)
    assert shares[0].min() > 0 and shares[1].max() == 0 and forecast.needed[1] > 0.9


@pytest.mark.parametrize("keep", [0.02, 0.3, 1.0])
@pytest.mark.parametrize("needs", [(0.03, 0.9), (1e9, 1e9)], ids=["unlike", "one level"])
def test_a_fixed_share_is_that_share_of_the_blocks_however_loud_a_head_is(keep, needs):
    shares, _, _ = spend(needs, error=0, most=keep)
    assert shares.mean() == pytest.approx(keep, rel=0.01)
    assert torch.equal(spend(needs, sizes=[1e6, 1], error=0, most=keep)[0], shares)


def in_slices(gains, sizes, at_once):
    """Returns each head's share and error, and the item's error."""
    gains, sizes = (torch.tensor([x], dtype=torch.float64) for x in (gains, sizes))
    run = Budget(Terms(torch.tensor([[0.06]]), torch.tensor([[0.18]]), gains, sizes), {})
    call = calls.make(heads=gains.shape[1])
    order, shares = shares_by_slice(call, Sparsity(0.9, "", run), at_once)
    assert all(some.unique().numel() == 1 for some in shares[0].split(at_once))
    shares = shares[0, order[0].argsort()]
    errors = gains * budget.usual_error(shares)
    assert torch.allclose(run.forecast().errors * gains, errors)
    return shares, errors[0], budget.item_errors(errors, sizes).item()


def test_hard_heads_share_a_slice_so_the_same_budget_takes_fewer_blocks():
    gains, sizes = [0.3, 9, 0.4, 0.3, 8, 0.3, 0.5, 0.4], [1] * 8
    shares, errors, whole = in_slices(gains, sizes, 2)
    assert whole == pytest.approx(0.06, rel=0.02) and errors.max() <= 0.18
    assert shares[1] == shares[4] > 3 * shares[0]
    assert shares.mean() < 0.6 * in_slices(gains, sizes, 8)[0].mean()


@pytest.mark.parametrize("size", [1e-3, 1e-25, 0])
def test_a_quiet_slice_stays_within_the_bound_of_its_hardest_head(size):
    _, errors, whole = in_slices([1, 4, 1, 2, 1], [1, size, 1, size, 1], 2)
    assert errors[1] == pytest.approx(0.18) and errors.max() < 0.1801 and whole < 0.0601
