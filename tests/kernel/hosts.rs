//! `cepctl serve` on a host as it really is: several ports, modules that load on demand, and systemd.

use rdma_cep_tests::lab::{Host, eventually};

use crate::Scene;
use crate::serve::{RUN, assert_as_linux, serve_with};

/// Runs a command on a guest when it is dropped, so that a failure leaves the guest as it was.
struct Undo(&'static Host, &'static str);

impl Drop for Undo {
    fn drop(&mut self) {
        self.0.spawn(self.1).finish();
    }
}

fn with_more_ports(guest: &'static Host) -> Undo {
    guest.run("python3 /job/ucma_hosts.py build");
    Undo(guest, "python3 /job/ucma_hosts.py remove")
}

/// Gives the guest the `modprobe` of a real host, with the CM's modules unloaded.
fn with_modprobe(guest: &'static Host) -> Undo {
    guest.set_kernel_cm(false);
    guest.run(
        "printf '#!/bin/sh\\nexec env MODPROBE_OPTIONS=\"-d /tmp\" /usr/sbin/modprobe \"$@\"\\n' >/tmp/modprobe && \
         chmod +x /tmp/modprobe && echo /tmp/modprobe >/proc/sys/kernel/modprobe",
    );
    Undo(guest, "echo /sbin/modprobe >/proc/sys/kernel/modprobe; rm -rf /etc/modprobe.d")
}

fn has_kernel_cm(guest: &Host) -> bool {
    guest.spawn("test -d /sys/module/ib_cm").finish().0 == 0
}

pub(crate) fn routes_neighbours_and_ports_are_as_with_the_kernel(Scene { kernel, .. }: Scene) {
    let script = format!("python3 /job/ucma_hosts.py {}", kernel.ipv4);
    let _ports = with_more_ports(kernel);
    let theirs = kernel.run(&format!(
        "mount -t configfs none /sys/kernel/config && cd /sys/kernel/config/rdma_cm && mkdir rxe1 && \
         echo 104 >rxe1/ports/1/default_roce_tos && rmdir rxe1 && cd / && umount /sys/kernel/config && {script}"
    ));
    let _server = serve_with(kernel, "--tos 104");
    // The script has replaced rxe1, which gave it the next index.
    let index = |output: &str| {
        output.split_once(", ").and_then(|(_, rest)| rest.split_once(')')).unwrap().0.to_owned()
    };
    let ours = kernel.run(&format!("{RUN} {script}"));
    let [theirs, ours] =
        [theirs, ours].map(|output| output.replace(&format!(", {})", index(&output)), ", rxe1)"));
    assert_as_linux(&theirs, &ours, 18);
    assert!(ours.contains("class 104 level 3"), "{ours}");
    let log = kernel.run("cat /tmp/serve.log");
    assert!(log.contains("rxe1 port 1 has gone") && log.contains("rxe1 port 1 has come"), "{log}");
}

pub(crate) fn ib_cm_loads_beside_us_and_keeps_to_the_other_ports(Scene { kernel, .. }: Scene) {
    let (_modprobe, _ports) = (with_modprobe(kernel), with_more_ports(kernel));
    let (ours, theirs) = (kernel.ipv4, "192.0.2.1");
    let ping = |run, to| {
        let listens = "{ rdma resource show cm_id; cepctl status; } 2>/dev/null | grep -qi listen";
        format!(
            "{run} rping -s -a {to} -C 1 & until {listens}; do sleep 0.1; done; {run} rping -c -a {to} -C 1 -V && wait $!"
        )
    };
    let server = serve_with(kernel, &ours.to_string());
    kernel.run(&ping(RUN, ours.to_string()));
    assert!(!has_kernel_cm(kernel), "`cepctl run` has loaded it");

    // This is the control: any other librdmacm program does load it.
    kernel.spawn(&ping("", theirs.into())).succeed_as_stock();
    assert!(has_kernel_cm(kernel));
    eventually("the warning", || {
        kernel.run("cat /tmp/serve.log").contains("hears nothing on rxe0 port 1").then_some(())
    });
    drop(server);
    // As in a container, the kernel's device is there with no node.
    let _server = kernel.spawn("exec cepctl serve >/tmp/serve.log");
    eventually("the report", || {
        kernel.run("cat /tmp/serve.log").contains("owns the CM messages of rxe1").then_some(())
    });
    kernel.run(&format!("mv /dev/infiniband/rdma_cm /dev/away; {}; status=$?; mv /dev/away /dev/infiniband/rdma_cm; exit $status", ping(RUN, ours.to_string())));
    // ib_cm has passed over our port, and takes it only by loading again.
    kernel.set_kernel_cm(false);
}

pub(crate) fn the_unit_starts_before_its_dependent_and_survives_a_restart(
    Scene { kernel, .. }: Scene,
) {
    let _modprobe = with_modprobe(kernel);
    let mut systemd = kernel
        .spawn(&format!("rm -f /tmp/dependent; boot-systemd {} & echo pid=$!; wait", kernel.ipv4));
    let inside = format!("nsenter -a -t $(pgrep -P {})", systemd.until("pid=").get("pid"));
    eventually("the dependent unit", || {
        (kernel.spawn("grep -q STATE /tmp/dependent").finish().0 == 0).then_some(())
    });

    // The kernel runs modprobe outside systemd's namespace, so the rule must find cepctl there too.
    kernel.run("mount -t tmpfs bin /usr/local/bin && cp /job/cepctl /usr/local/bin/");
    // While the server is stopped, a stock program must not hand its port to ib_cm.
    kernel.run(&format!("{inside} systemctl stop cepctl"));
    kernel.spawn("timeout 10 rping -s").finish();
    assert!(
        kernel
            .spawn(&format!("{inside} /tmp/modprobe rdma_ucm"))
            .finish()
            .1
            .contains("no server is at")
    );
    assert!(!has_kernel_cm(kernel));
    kernel.run(&format!("{inside} systemctl start cepctl"));

    // While it runs, ib_cm may load. Only inside systemd's namespace can the rule reach the server.
    kernel.run(&format!("{inside} /tmp/modprobe rdma_ucm"));
    assert!(has_kernel_cm(kernel));
    kernel.run(&format!(
        "{inside} systemctl restart cepctl && {inside} /usr/local/bin/cepctl status"
    ));
    drop(systemd);
    kernel.set_kernel_cm(false);

    // A rule that has outlived cepctl holds nothing back.
    kernel.run("umount /usr/local/bin && /tmp/modprobe rdma_ucm");
    assert!(has_kernel_cm(kernel));
    kernel.set_kernel_cm(false);
}
