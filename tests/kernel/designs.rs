//! Other people's stacks: our verdicts on their defects, and what can be built on ours.

use crate::Scene;
use crate::bindings::{BINDINGS, built};
use crate::meeting::fresh_port;
use crate::umad::stock_rping_client;

const AS_NOBODY: &str = "setpriv --reuid 65534 --regid 65534 --clear-groups";

pub(crate) fn our_verdict_on_each_defect_is_what_linux_does(Scene { host, kernel, .. }: Scene) {
    let (port, number) = (fresh_port(), kernel.link_local.octets()[15]);
    let _listeners = [kernel.ipv4, kernel.ipv6]
        .map(|ip| kernel.spawn(&format!("QUIET=1 rdmacm-bench serve {ip} {port} accept")));
    rdma_cep_tests::lab::eventually("both listeners", || {
        let ids = kernel.run("rdma resource show cm_id");
        (ids.matches(&format!(":{port}")).count() >= 2).then_some(())
    });
    // The frames go straight to the guest's TAP, so that no bridge can drop one first.
    let mut script = host.spawn(&format!(
        "cd $(mktemp -d); {}/bin/python -B {}/tools/against_linux.py tap{number} {} {} {port}",
        built("venv"),
        env!("CARGO_MANIFEST_DIR"),
        kernel.ipv4,
        kernel.ipv6,
    ));
    let mut clients = Vec::new();
    loop {
        let line = script.line();
        println!("{}", line.0);
        match line.word() {
            "connect" => clients
                .push(kernel.spawn(&format!("rping -c -C 1 -a {} -p {port}", line.get("to")))),
            "agreed" => break,
            _ => {}
        }
    }
    script.succeed();
}

pub(crate) fn the_nvme_example_writes_a_block_and_reads_it_back(Scene { host, kernel, .. }: Scene) {
    let (nqn, root) = ("nqn.2026-01.test:lab", "/sys/kernel/config/nvmet");
    kernel.run(&format!(
        "set -e; for m in $(cat /modules/nvme); do [ -d /sys/module/$m ] || insmod /modules/$m.ko; done; \
         mount -t configfs config /sys/kernel/config; \
         mkdir -p {root}/subsystems/{nqn}/namespaces/1 {root}/ports/1; cd {root}/subsystems/{nqn}; \
         echo 1 >attr_allow_any_host; echo -n /dev/ram0 >namespaces/1/device_path; echo 1 >namespaces/1/enable; \
         cd {root}/ports/1; echo rdma >addr_trtype; echo ipv4 >addr_adrfam; echo {} >addr_traddr; \
         echo 4420 >addr_trsvcid; ln -s {root}/subsystems/{nqn} subsystems/",
        kernel.ipv4
    ));
    let nvme = |nqn| {
        host.spawn(&format!("{} nvme {}:4420 {nqn} 'with no root'", as_nobody(host), kernel.ipv4))
            .finish()
    };
    let (written, refused) = (nvme(nqn), nvme("nqn.2026-01.test:other"));
    let block = kernel.run("dd if=/dev/ram0 bs=512 count=1 iflag=direct status=none | tr -d '\\0'");
    // Other cases unload the CM, which the target would hold, and mount configfs themselves.
    kernel.run(&format!("rm {root}/ports/1/subsystems/{nqn} && rmmod nvmet_rdma"));
    kernel.run("umount /sys/kernel/config");
    assert_eq!(written, (0, "block 0 has 512 bytes: with no root\n".into()));
    assert_eq!(block, "with no root");
    assert!(refused.0 == 1 && refused.1.contains("status 0x182"), "{refused:?}");
}

/// A lab that an ordinary user runs has only one user, who is no root outside it.
fn as_nobody(host: &rdma_cep_tests::lab::Host) -> &'static str {
    if host.spawn(&format!("{AS_NOBODY} true")).finish().0 == 0 { AS_NOBODY } else { "" }
}

pub(crate) fn a_python_device_meets_the_stock_rping(Scene { host, kernel, .. }: Scene) {
    let (ours, port) = (host.ipv4, fresh_port());
    let python = format!("{}/bin/python -u {BINDINGS}/python/examples", built("venv"));
    let mut server = host.spawn(&format!("{python}/rping_server.py {ours} {port}"));
    server.expect("listening");
    stock_rping_client(kernel, 3, &format!("-a {ours} -p {port} -S 3000 -v -V"));
    assert_eq!(server.succeed().matches("rdma-ping-").count(), 3);
}
