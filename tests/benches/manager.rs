//! The codec and the manager, with no I/O: `cargo bench --bench manager`.
#![allow(missing_docs, reason = "criterion's macros make a public function")]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use rdma_cep::mad::roce::Flow;
use rdma_cep::mad::{Kind, Mad, Qpn, Rep};
use rdma_cep_tests::cycles::{Cycles, full};

fn codec(criterion: &mut Criterion) {
    let build = || {
        Mad::new(
            1,
            Rep::default()
                .set_local_qpn(black_box(Qpn::MAX))
                .set_pdata(black_box(full(Kind::Rep)))
                .unwrap(),
        )
    };
    let (mad, flow) = (
        build(),
        Flow::new("192.0.2.1:1".parse().unwrap(), "192.0.2.2:4791".parse().unwrap()).unwrap(),
    );
    let frame = flow.frame(mad.as_bytes(), 7);
    criterion.bench_function("build a REP", |bencher| bencher.iter(build));
    criterion.bench_function("parse a REP", |bencher| {
        bencher.iter(|| Mad::parse(black_box(mad.as_bytes())).unwrap().get().map(Rep::local_qpn))
    });
    criterion.bench_function("frame with ICRC", |bencher| {
        bencher.iter(|| flow.frame(black_box(mad.as_bytes()), 7))
    });
    criterion
        .bench_function("verify ICRC", |bencher| bencher.iter(|| flow.verify(black_box(&frame))));
}

fn manager(criterion: &mut Criterion) {
    let mut cycles = Cycles::default();
    criterion
        .bench_function("64 cycles of two managers", |bencher| bencher.iter(|| cycles.run(64)));
}

criterion_group!(benches, codec, manager);
criterion_main!(benches);
