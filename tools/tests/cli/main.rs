//! `cepctl`, as a script would use it.

mod check;
mod connections;
mod decode;
mod explain;
mod flood;
mod forms;
mod run;
mod serve;
