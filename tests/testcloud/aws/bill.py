"""What AWS would charge, from an instance's own history. It shares no code or figure with Tidemill."""

HOUR_S = 3600
MINIMUM_RUN_S = 60  # at each start
ADDRESS_HOURLY_USD = 0.005
GIB_MONTHLY_USD = {"gp3": 0.08, "gp2": 0.10}
MONTH_H = 730


def charge_usd(changes, now, machine_hourly_usd, address_hourly_usd, disk_hourly_usd):
    """`changes` holds (time, state). A machine is billed while `running`, and its disk until `terminated`."""
    usd = 0.0
    ends = [*(at for at, _ in changes[1:]), now]
    for (since, state), until in zip(changes, ends, strict=True):
        if state == "running":
            usd += machine_hourly_usd * max(until - since, MINIMUM_RUN_S)
            usd += address_hourly_usd * (until - since)
        if state != "terminated":
            usd += disk_hourly_usd * (until - since)
    return usd / HOUR_S


def instance_usd(instance, now):
    disks = (volume.settings for volume in instance.volumes)
    monthly_usd = sum(disk["VolumeSize"] * GIB_MONTHLY_USD[disk.get("VolumeType", "gp2")] for disk in disks)
    address_hourly_usd = ADDRESS_HOURLY_USD if instance.wants_public_ip else 0.0
    return charge_usd(instance.changes, now, instance.hourly_usd, address_hourly_usd, monthly_usd / MONTH_H)
