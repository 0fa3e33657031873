"""Runs a comparison's trials: the plan, then further where it is near a limit, then smaller."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from ulpgate.gpu.ptx.simulator import Outcome
from ulpgate.programs.device import FILLERS
from ulpgate.schema.errors import RequestError
from ulpgate.schema.report import SEVERITIES_WORST_FIRST, mildest_failing, reaches
from ulpgate.tensors.arguments import elements_in
from ulpgate.tensors.changes import KINDS
from ulpgate.tensors.comparison import Comparison, Trial
from ulpgate.tensors.preparation import MAX_ELEMENTS, VALUE_ELEMENTS, Prepared
from ulpgate.tensors.sizes import Group, Sizes, elements_at, halved, shapes_of, smallest
from ulpgate.tensors.trials import Recipe
from ulpgate.tensors.yardstick import Regression

Mapper = Callable[[Iterable[Recipe]], Iterator[Trial]]  # judges recipes, in order
# In units of `Exact.work`: for all trials, for the example at its own size, and for a long one.
_TOTAL_WORK, _OWN_WORK, _LONG_WORK = 1 << 30, 1 << 28, 1 << 25
_LIGHT_WORK = 32  # for each element; only memory limits the size of such a program
_LEAST_TRIALS, _TILE = 24, 64
# Past the longest usual block. Triton would take minutes to compile one for the longer.
_LONGEST, _LONGEST_SIMULATED = 16_411, 4_099
_NEAR, _PUSHED = 0.5, 3
_FURTHER_EXAMPLES, _MOST_OUTCOMES = 8, 32


class Search:
    def __init__(
        self, prepared: Prepared, judged: Mapper, progress: Callable[[float], None]
    ) -> None:
        self.comparison, self.planner = prepared.comparison, prepared.planner
        self.options, self._judged, self._progress = self.comparison.options, judged, progress
        self._given = shapes_of(prepared.given)
        self.trials: list[Trial] = []
        self.budget, self.stopped_early = self.options.trials, False
        self.unjudged_outcomes = 0
        self._seen: set[Recipe] = set()

    def _run(self, recipes: Iterable[Recipe]) -> None:
        new = [] if self.stopped_early else [one for one in recipes if one not in self._seen]
        self._seen.update(new)
        level = mildest_failing(self.options.fail_on) or "minor"
        for trial in self._judged(dict.fromkeys(new)):
            self.trials += [trial] if trial.outcome != "inapplicable" else []
            self._progress(min(0.9, 0.9 * len(self.trials) / self.budget))
            if self.options.stop_early and trial.severity and reaches(trial.severity, level):
                self.stopped_early = True
                return

    def run(self) -> None:
        """Raises `RequestError` if a side refuses the example."""
        self._run([Recipe()])
        if (example := self.trials[0]).outcome == "refused":
            raise RequestError(example.refused_by or "args", f"on the example, {example.reason}")
        if "trials" not in self.options.model_fields_set:
            self.budget = min(self.budget, max(_LEAST_TRIALS, _TOTAL_WORK // max(example.work, 1)))
        reserve = min(2 * len(self.planner.groups) + 2 * _PUSHED, self.budget // 8)
        further = list(self._further_examples()) if callable(self.options.sizes) else []
        self._run(further[: self.budget // 4])
        self._run(self.planner.recipes(max(self.budget - len(self.trials) - reserve, 0)))
        if reserve:
            self._run_longest(example)
            self._run(self._at_whole_multiples())
        self._run(self._at_given_sizes(example))
        self._run(self._other_outcomes())
        self._run(self._other_fillers())
        for _ in range(2 if reserve else 0):
            near = [one for one in self.trials if one.outcome == "passed" and one.nearness > _NEAR]
            near.sort(key=lambda trial: -trial.nearness)
            self._run(one for trial in near[:_PUSHED] for one in self.planner.pushed(trial.recipe))

    def _further_examples(self) -> Iterator[Recipe]:
        changes = list(self.planner.value_changes())
        for number in range(_FURTHER_EXAMPLES):
            seed = self.options.seed + number
            yield Recipe(seed=seed, source=seed)
            yield from (Recipe(one, (), seed, source=seed) for one in changes[number:24:8])

    def _at_size(self, group: Group) -> dict[int, Trial]:
        """The trials that changed only that group's size, or others' to make room."""
        return {
            size: trial
            for trial in self.trials
            if trial.recipe.is_example
            and (size := dict(trial.recipe.sizes).get(group.axes[0], 0))
            and {axis for axis, one in trial.recipe.sizes if one >= size} == {*group.axes}
        }

    def _power(self, group: Group, example: Trial) -> int:
        """Of a group's size, with which the work has grown."""
        tried = {size: one for size, one in self._at_size(group).items() if one.work}
        if (longest := max(tried, default=0)) <= 2 * group.size:
            return 1
        others = [
            one for one in smallest(self.planner.groups) if {*one.axes}.isdisjoint(group.axes)
        ]
        sizes = dict(tried[longest].recipe.sizes)
        shrunk = math.prod(sizes.get(one.axes[0], one.size) / one.size for one in others)
        growth = tried[longest].work / shrunk / max(example.work, 1)
        return max(math.ceil(math.log(growth) / math.log(longest / group.size) - 0.2), 1)

    def _work_at(self, sizes: Sizes, example: Trial) -> float:
        new, values = dict(sizes), self.comparison.example.values
        atoms = smallest(self.planner.groups)
        parted = {axis for one in atoms for axis in one.axes}
        growth = math.prod(
            (ratio := new.get(one.axes[0], one.size) / one.size)
            ** (self._power(one, example) if ratio > 1 else 1)
            for one in self.planner.groups
            if one in atoms or not parted.issuperset(one.axes)
        )
        return example.work * max(growth, elements_at(values, sizes) / max(elements_in(values), 1))

    def _run_longest(self, example: Trial) -> None:
        """Sums that grow steadily lose most in a narrow accumulator, so values are shifted too."""
        longest: dict[Group, Sizes] = {}
        for _ in range(2):  # the first step shows how the work grows
            for group in self.planner.groups:
                longest[group] = self._longer(group, example) or longest.get(group, ())
            self._run(Recipe((), one, self.options.seed) for one in longest.values() if one)
        shift = self.planner.of_all("offset", 1)
        # These are whole tiles, where the first were ragged, so a fast path is long too.
        tiled = (_in_whole_tiles(group, sizes) for group, sizes in longest.items() if sizes)
        self._run(Recipe(shift, sizes, self.options.seed) for sizes in tiled)

    def _longer(self, group: Group, example: Trial) -> Sizes:
        """As long as the work allows, which is taken to be quadratic until two trials tell."""
        tried = {size: one for size, one in self._at_size(group).items() if size > 2 * group.size}
        if not tried:
            return ()
        measured = sorted((size, one.work_per_element) for size, one in tried.items() if one.work)
        *earlier, (known, density) = measured or [(group.size, example.work_per_element)]
        shorter, its_density = earlier[-1] if earlier else (0, 0)
        slope = max(density - its_density, 0) / (known - shorter)
        size = _LONGEST_SIMULATED if example.launches else _LONGEST
        step = 1 if tried[max(tried)].is_judged else group.size  # it may take only whole tiles
        while sizes := self.planner.lengthened(group, size // step * step, 2):
            if (size := dict(sizes)[group.axes[0]]) <= max(tried):
                break
            elements = elements_at(self.comparison.example.values, sizes)
            if elements * (density + slope * (size - known)) <= _LONG_WORK:
                return sizes
            size = size // 2 | 1
        return ()

    def _at_given_sizes(self, example: Trial) -> Iterator[Recipe]:
        """The example as it was given or, if that costs too much, each of its sizes in turn."""
        values, groups, given = self.comparison.example.values, self.planner.groups, self._given
        if given == shapes_of(values):
            return
        sizes = tuple(((name, at), size) for name in given for at, size in enumerate(given[name]))
        own, most = self.comparison.own, _OWN_WORK // (4 if example.launches else 1)
        most = max(most, _LIGHT_WORK * (count := elements_in(own or {})))
        if own and count <= MAX_ELEMENTS and self._work_at(sizes, example) <= most:
            yield Recipe(source="own")
            return
        for group in smallest(groups):
            others = [one for one in smallest(groups) if one != group]
            size = dict(sizes).get(group.axes[0], group.size)
            alone = halved(values, others, VALUE_ELEMENTS, 2, group.at(size))
            if size > group.size and self._work_at(alone, example) <= _LONG_WORK:
                yield Recipe(sizes=alone, seed=self.options.seed)

    def _at_whole_multiples(self) -> Iterator[Recipe]:
        """Code that refuses a ragged size may still take more tiles, or an odd count of them."""
        for group in self.planner.groups:
            if any(one.refused_by == "candidate" for one in self._at_size(group).values()):
                sizes = [group.size // 2, 2 * group.size, 3 * group.size]
                yield from (
                    Recipe(sizes=group.at(size), seed=self.options.seed) for size in sizes if size
                )

    def _resized_examples(self) -> list[Trial]:
        judged = (trial for trial in self.trials if trial.is_judged)
        return [trial for trial in judged if trial.recipe.sizes and trial.recipe.is_example]

    def _other_outcomes(self) -> Iterator[Recipe]:
        """Another configuration or order of blocks fails by size, so these share out the sizes."""
        firsts: dict[Outcome, Recipe] = {}
        for trial in self.trials:
            firsts |= {one: trial.recipe for one in trial.outcomes if one not in firsts}
        outcomes = list(firsts)[:_MOST_OUTCOMES]
        self.unjudged_outcomes = 0 if self.stopped_early else len(firsts) - len(outcomes)
        resized = self._resized_examples()
        by_size = [one for one in outcomes if one.subject in ("autotuning", "atomics")]
        step = math.ceil(len(resized) * len(by_size) / self.budget) or 1
        longest = sorted(resized, key=lambda trial: trial.work)[-1:]
        for at, outcome in enumerate(outcomes):
            others = [*resized[:1], *longest, *resized[at % step :: step]] * (outcome in by_size)
            for recipe in (firsts[outcome], *(trial.recipe for trial in others)):
                yield replace(recipe, outcome=outcome)

    def _other_fillers(self) -> Iterator[Recipe]:
        """A maximum passes over NaN and -1, and any filler but 0 is a true boolean."""
        if any(trial.launches for trial in self.trials):
            for recipe in (Recipe(), *(trial.recipe for trial in self._resized_examples()[:1])):
                yield from (replace(recipe, filler=one) for one in (*FILLERS[1:], 0))


def _in_whole_tiles(group: Group, sizes: Sizes) -> Sizes:
    """A multiple of the group's own size stays, since code may take no other."""
    size = dict(sizes)[group.axes[0]]
    whole = -(-size // _TILE) * _TILE if size > _TILE and size % group.size else size
    return tuple((dict(sizes) | dict(group.at(whole))).items())


def shown(trial: Trial, wanted: Regression) -> Regression | None:
    """Its regression of that cause, if it is as severe."""
    alike = (one for one in trial.regressions if one.cause == wanted.cause)
    return next((one for one in alike if reaches(one.severity, wanted.severity)), None)


def worst_of_each_cause(trials: list[Trial]) -> list[tuple[Trial, Regression]]:
    """Worst first. Of equals, the one with the fewest changes."""

    def rank(pair: tuple[Trial, Regression]) -> tuple[int, bool, int, int]:
        recipe, severity = pair[0].recipe, SEVERITIES_WORST_FIRST.index(pair[1].severity)
        return (
            severity,
            recipe.source == "own",
            len(recipe.changes) + bool(recipe.sizes),
            pair[0].work,
        )

    found: dict[str, tuple[Trial, Regression]] = {}
    for pair in sorted(((one, each) for one in trials for each in one.regressions), key=rank):
        found.setdefault(pair[1].cause, pair)
    return list(found.values())


class Shrinker:
    """Finds the mildest recipe, and then the smallest, that still shows a regression."""

    def __init__(
        self, comparison: Comparison, groups: list[Group], trial: Trial, wanted: Regression,
        attempts: int, progress: Callable[[], None],
    ) -> None:  # fmt: skip
        self._comparison, self._wanted, self._progress = comparison, wanted, progress
        self._groups = smallest(groups) if trial.recipe.source == "base" else []
        self._attempts = min(attempts, _TOTAL_WORK // 4 // max(trial.work, 1))
        self.recipe = trial.recipe

    def _adopts(self, recipe: Recipe) -> bool:
        if self._attempts <= 0 or recipe == self.recipe:
            return False
        self._attempts -= 1
        self._progress()
        if is_shown := bool(shown(self._comparison.judge(recipe), self._wanted)):
            self.recipe = recipe
        return is_shown

    def _resized(self, group: Group, size: int) -> Recipe:
        others: Sizes = tuple(pair for pair in self.recipe.sizes if pair[0] not in group.axes)
        return replace(self.recipe, sizes=others + (group.at(size) if size != group.size else ()))

    def _size(self, group: Group) -> int:
        return dict(self.recipe.sizes).get(group.axes[0], group.size)

    def mildest(self) -> Recipe:
        """With only the changes and the sizes that it needs."""
        if not self._adopts(replace(self.recipe, sizes=())):
            for group in sorted(self._groups, key=lambda group: self._size(group) < group.size):
                is_needed = not self._adopts(self._resized(group, group.size))
                while is_needed and (size := self._size(group)) > 2 * group.size:
                    is_needed = self._adopts(self._resized(group, size // 2 | size % 2))
        for change in self.recipe.changes:
            others = tuple(one for one in self.recipe.changes if one != change)
            self._adopts(replace(self.recipe, changes=others))
        for at, change in enumerate(self.recipe.changes):
            if mildest := KINDS[change.kind].mildest:
                passing, failing = mildest(self._comparison.profiles[change.name]), change.level
                while abs(failing - passing) > 1 and (change.level > passing or not passing):
                    changes = list(self.recipe.changes)
                    changes[at] = change._replace(level=(middle := (passing + failing) // 2))
                    is_shown = self._adopts(replace(self.recipe, changes=tuple(changes)))
                    passing, failing = (passing, middle) if is_shown else (middle, failing)
        return self.recipe

    def smallest(self) -> Recipe:
        for group in sorted(self._groups, key=lambda group: -group.size):
            is_shown = not self._adopts(self._resized(group, 1))
            while is_shown and (size := self._size(group)) > 3:
                is_shown = self._adopts(self._resized(group, size // 2 | size % 2))
        return self.recipe
