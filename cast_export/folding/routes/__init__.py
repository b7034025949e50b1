"""The fold routes, one class each, and the choice among them."""

from cast_export.architectures import Family
from cast_export.errors import InputError
from cast_export.folding.routes.base import OtherFamilyError, Route, UnsupportedRouteError
from cast_export.folding.routes.output_bias import AttentionBiasRoute, ExistingBiasRoute
from cast_export.folding.routes.redeclare import RedeclareRoute
from cast_export.folding.routes.spare_heads import SpareHeadsRoute
from cast_export.folding.routes.value_bias import ReplicateRoute, ValueBiasRoute
from cast_export.folding.routes.weight import WeightRoute
from cast_export.folding.routes.widen import WidenRoute

ROUTES: dict[str, type[Route]] = {
    route_class.name: route_class
    for route_class in (
        ExistingBiasRoute,
        AttentionBiasRoute,
        RedeclareRoute,
        ValueBiasRoute,
        ReplicateRoute,
        SpareHeadsRoute,
        WidenRoute,
        WeightRoute,
    )
}


def select_route(family: Family, requested: str | None = None, *, has_gates: bool = True) -> Route:
    """Return the route named `requested`, or else the default for `family`.

    The default is the adapter's first exact route. The weight route replaces it if it enlarges the model
    or does not exist, unless the user's own adapter lists it or the plan has no gates (`has_gates`).
    """
    if requested:
        route, reasons = _find_route(family, (requested,), reports_other_family=True)
        if route is None:
            raise InputError(
                f"{family.name} has no {requested} fold ({reasons}). Leave out route={requested}."
            )
        return route
    names = tuple(name for name in family.adapter.routes if has_gates or name != WeightRoute.name)
    route, reasons = _find_route(family, _prefer_existing_bias(family, names))
    if has_gates and (route is None or (route.enlarges_model and not family.adapter.is_custom)):
        return WeightRoute(family)
    if route is None:
        raise InputError(
            f"{family.name} has no exact fold ({reasons}), and the plan has no gates for the weight route. "
            "Give it to `bake` as plan=FILE, which adds them."
        )
    return route


def find_exact_route(family: Family) -> Route | None:
    """Return the adapter's first exact route that `family` supports, whatever its cost."""
    names = tuple(name for name in family.adapter.routes if name != WeightRoute.name)
    return _find_route(family, _prefer_existing_bias(family, names))[0]


def _prefer_existing_bias(family: Family, names: tuple[str, ...]) -> tuple[str, ...]:
    return (ExistingBiasRoute.name,) if family.layout.has_output_bias else names


def _find_route(
    family: Family, names: tuple[str, ...], *, reports_other_family: bool = False
) -> tuple[Route | None, str]:
    """Return the first supported route of `names`, or None and the reasons."""
    if unknown := [name for name in names if name not in ROUTES]:
        raise InputError(f"There is no route called {unknown[0]}. Choose from {', '.join(ROUTES)}.")
    reasons = []
    for name in names:
        try:
            return ROUTES[name](family), ""
        except UnsupportedRouteError as error:
            if reports_other_family or not isinstance(error, OtherFamilyError):
                reasons.append(str(error))
    return None, "; ".join(dict.fromkeys(reasons))
