// Bare managers on 192.0.2.N, joined by a link in memory, on a clock of their own.
#include <rdma_cep.h>
#include <stdio.h>
#include <stdlib.h>

#define MS 1000000ull
#define EXPECT(condition, ...) ((condition) ? (void)0 : (fprintf(stderr, __VA_ARGS__), exit(1)))

static rcep_manager *hosts[8];
static uint64_t now;

static rcep_address at(uint8_t host) { return rcep_ipv4(192, 0, 2, host, 7471); }

// With 0 connections it has the default, 8.
static rcep_manager *boot(uint8_t host, uint32_t connections) {
  rcep_config config;
  uint8_t seed[16] = {host};
  rcep_cid listener;
  rcep_config_init(&config, sizeof config);
  config.max_connections = connections;
  size_t size = rcep_manager_size(&config);
  EXPECT(!rcep_manager_init(&hosts[host], &config, seed, malloc(size), size), "no manager\n");
  rcep_listen(hosts[host], at(host), &listener);
  return hosts[host];
}

static rcep_params *qp(uint32_t qpn) {
  static rcep_params params;
  rcep_params_init(&params, sizeof params, qpn);
  return &params;
}

static int next(rcep_manager *manager, rcep_event *event) { return rcep_poll_event(manager, event, sizeof *event) > 0; }

// Lets time pass, and carries packets until none is left.
static void pass(uint64_t time) {
  uint8_t packet[RCEP_MAX_PACKET];
  now += time;
  for (int moved = 1; moved--;)
    for (int n = 0; n < 8; n++) {
      if (!hosts[n]) continue;
      rcep_handle_timeout(hosts[n], now);
      for (int len; (len = rcep_poll_packet(hosts[n], packet, sizeof packet)) > 0; moved = 1)
        rcep_handle_packet(hosts[packet[19]], now, packet, len);
    }
}
