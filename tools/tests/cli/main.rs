//! `cepctl`, as a script would use it.

mod check;
mod check_client;
mod connections;
mod decode;
mod encode;
mod evidence;
mod explain;
mod flood;
mod forms;
mod hex;
mod listener;
mod run;
mod serve;
mod services;
