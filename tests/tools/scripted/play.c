// Plays a script from standard input on two managers. tests/examples/scripted.rs describes the lines.
#include <inttypes.h>
#include <rdma_cep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static rcep_manager *managers[2];
static rcep_cid cids[2];
static uint64_t now;

static void print_hex(const uint8_t *bytes, int len) {
  while (len--) printf("%02x", *bytes++);
  puts("");
}

static int play(const char *verb, int side, int number, int qpn, const char *pdata) {
  rcep_manager *manager = managers[side];
  rcep_cid cid = cids[side];
  rcep_params params;
  rcep_qp_attrs a;
  uint8_t packet[RCEP_MAX_PACKET];
  rcep_params_init(&params, sizeof params, qpn);
  params.pdata = pdata, params.pdata_len = strlen(pdata), params.traffic_class = 104, params.mtu = 512;
  if (!strcmp(verb, "listen")) return rcep_listen(manager, rcep_ipv4(192, 0, 2, side + 1, number), &cid);
  if (!strcmp(verb, "connect"))
    return rcep_connect(manager, now, rcep_ipv4(192, 0, 2, side + 1, 0), rcep_ipv4(192, 0, 2, 2 - side, number), &params, &cids[side]);
  if (!strcmp(verb, "accept")) return rcep_accept(manager, now, cid, &params);
  if (!strcmp(verb, "reject")) return rcep_reject(manager, now, cid, pdata, strlen(pdata));
  if (!strcmp(verb, "confirm")) return rcep_confirm(manager, now, cid);
  if (!strcmp(verb, "disconnect")) return rcep_disconnect(manager, now, cid);
  if (!strcmp(verb, "destroy")) return rcep_destroy(manager, now, cid);
  if (!strcmp(verb, "wait")) {
    /* A bare manager serves only as many timers at once as it can queue packets for. */
    for (now += number * 1000000ull; rcep_next_deadline(manager) <= now;) rcep_handle_timeout(manager, now);
    return 0;
  }
  if (!strcmp(verb, "attrs")) {
    if (rcep_get_qp_attrs(manager, cid, &a, sizeof a)) return -1;
    return printf("attrs %u %u %u %u %u %u %u %u %u %u %u\n", a.dest_qp_num, a.rq_psn, a.sq_psn, a.flow_label, a.pkey,
                  a.path_mtu, a.traffic_class, a.max_rd_atomic, a.timeout, a.retry_cnt, a.hop_limit);
  }
  for (int len; (len = rcep_poll_packet(manager, packet, sizeof packet)) > 0;) {
    printf("packet "), print_hex(packet, len);
    if (!strcmp(verb, "carry")) rcep_handle_packet(managers[1 - side], now, packet, len);
  }
  return 0;
}

int main(void) {
  static const char *const kinds[] = {"", "request", "reply", "established", "ended", "timewait_exit"};
  char verb[16], pdata[256];
  uint8_t received[RCEP_MAX_PDATA];
  rcep_config config;
  rcep_event event;
  rcep_config_init(&config, sizeof config);
  config.max_listeners = 2;
  for (int side = 0; side < 2; side++) {
    uint8_t seed[16] = {side + 1};
    rcep_manager_init(&managers[side], &config, seed, malloc(RCEP_MEMORY(8, 2)), RCEP_MEMORY(8, 2));
  }
  for (int side, number, qpn; scanf("%15s %d %d %d %255s", verb, &side, &number, &qpn, pdata) == 5;) {
    if (play(verb, side, number, qpn, pdata) < 0) puts("error");
    for (side = 0; side < 2; side++)
      while (rcep_poll_event(managers[side], &event, sizeof event) > 0) {
        printf("event %" PRIu64 " %s %u ", cids[side] = event.cid, kinds[event.kind], event.reject_reason);
        print_hex(received, rcep_get_pdata(managers[side], event.cid, received, sizeof received));
      }
  }
}
