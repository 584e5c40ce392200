"""Gives each start the recipe that suits its node, and the uv that builds it."""

from __future__ import annotations

import os
from dataclasses import replace

from tidemill.config.settings import ARCHS
from tidemill.controller.context import Context
from tidemill.controller.home.arrival import came_with_home
from tidemill.controller.threads import in_thread
from tidemill.files.blobs import BlobStore
from tidemill.files.manifest import Entry, Manifest
from tidemill.model.errors import InputError, StoreError
from tidemill.model.jobs import JobRecord
from tidemill.model.nodes import NodeRecord
from tidemill.model.spec import Caller, JobSpec
from tidemill.protocol import recipes
from tidemill.schema.views import PoolEnvironment, PoolEnvironments

_uv_digests: list[str] = []  # of the program and of its manifest, once they have been stored


def pool_environments(context: Context, caller: Caller, spec: JobSpec) -> PoolEnvironments:
    """Of the pools that a job could run on."""
    found = []
    for allowed in context.queries.allowed_pools(spec, caller.user, caller.remote):
        pool = context.config.pools[allowed.name]
        is_here = pool.capabilities.is_controller_host
        has_hosts = pool.capabilities.has_hosts
        archs = (has_hosts and _hosts_archs(context, pool.name)) or pool.archs
        platforms = [recipes.platform_name("linux", arch) for arch in archs]
        platforms = [recipes.this_platform()] if is_here else platforms
        found.append(PoolEnvironment(pool.name, pool.environment, is_here, platforms, has_hosts))
    return PoolEnvironments(found, recipes.this_platform())


def _hosts_archs(context: Context, pool: str) -> list[str]:
    """Empty while they are not known."""
    status = context.queries.pool_status(pool)
    offers = (status and status.offers) or ()
    found = {offer.arch for offer in offers if offer.capacity.millicpus}
    return [] if any(offer.is_awaited for offer in offers) else [arch for arch in ARCHS if arch in found]


async def check_plan(context: Context, spec: JobSpec) -> list[str]:
    """Returns the manifests that it needs. Also has uv ready, which would otherwise hold up a start."""
    try:
        plan = recipes.load_plan(spec.environment_plan)
        manifests = sorted(recipes.plan_manifests(spec.environment_plan))
    except ValueError:
        raise InputError("Its environment_plan is not valid. Leave that to the client.") from None
    if not plan and spec.environment not in ("", "auto", "none"):
        raise InputError(
            "Only the client can read an environment's file. Submit it with `tidemill` or Client."
        )
    if any(recipe.key and not (recipe.uv or recipe.has_submitters_files) for recipe in plan.values()):
        await in_thread(lambda: store_uv(context.blobs))
    return manifests


def recipe_for(context: Context, job: JobRecord, node: NodeRecord) -> recipes.Recipe:
    if not job.spec.environment_plan:
        return recipes.Recipe()
    plan, image = recipes.load_plan(job.spec.environment_plan), job.spec.image
    pool = context.config.pools.get(node.pool)
    # A plan that serves no pool's default any more was still announced at the submit.
    is_wanted = (
        job.spec.environment or pool is None or pool.environment == "auto" or _none_builds(context, job)
    )
    is_here = context.queries.capabilities_of(node.site).is_controller_host
    # The owner of a moved controller submits from another computer, and then gives neither of these.
    is_from_here = not job.submission.remote and bool(job.spec.local_path or recipes.LOCAL in plan)
    if is_here and is_from_here and came_with_home(context.home, job.submission):
        is_from_here = False
        if is_wanted and plan.keys() == {recipes.LOCAL} and plan[recipes.LOCAL].key:
            raise StoreError(
                "its environment is for the machine that the controller has left; submit it again"
            )
    if is_here and is_from_here and not image:
        recipe = plan.get(recipes.LOCAL, recipes.Recipe())
        if not is_wanted:
            recipe = recipe.without_build()
    elif is_wanted and plan.keys() - {recipes.LOCAL}:
        platform = recipes.this_platform() if is_here else recipes.platform_name("linux", node.offer.arch)
        recipe = _for_platform(plan, recipes.container_platform(platform) if image else platform)
    else:
        recipe = recipes.Recipe()
    if recipe.key and not recipe.uv:
        return replace(recipe, uv=_uv_path() if is_here and not image else store_uv(context.blobs))
    return recipe


def _none_builds(context: Context, job: JobRecord) -> bool:
    """Whether the config was edited since the submit, so that none of the job's pools builds by default."""
    if not any(recipe.key for recipe in recipes.load_plan(job.spec.environment_plan).values()):
        return False
    caller = Caller(job.submission.user, job.submission.remote)
    return all(pool.environment != "auto" for pool in pool_environments(context, caller, job.spec).pools)


def _for_platform(plan: dict[str, recipes.Recipe], platform: str) -> recipes.Recipe:
    if platform not in plan:
        resolved = ", ".join(sorted(plan.keys() - {recipes.LOCAL}))
        raise StoreError(
            f"its environment was resolved for {resolved}, but its node is {platform}; "
            "set the pool's `arch`, and submit it again"
        )
    return plan[platform]


def _uv_path() -> str:
    import uv

    return uv.find_uv_bin()


def store_uv(blobs: BlobStore) -> str:
    """The manifest of this machine's uv. Slow the first time, and after the blobs were pruned."""
    if not _uv_digests or blobs.missing(_uv_digests):
        program = blobs.add_file(_uv_path())
        entry = Entry("uv", mode=0o755, size=os.path.getsize(_uv_path()), digest=program)
        _uv_digests[:] = program, blobs.add_bytes(Manifest([entry]).to_bytes())
    return _uv_digests[-1]
