//! `cepctl`, as a script would use it.

mod check;
mod connections;
mod decode;
mod encode;
mod evidence;
mod exec;
mod explain;
mod flood;
mod forms;
mod hex;
mod listener;
mod run;
mod serve;
mod services;
