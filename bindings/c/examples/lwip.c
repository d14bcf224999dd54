// Firmware on lwIP, with one QP. It connects to the peer's port 7471, and then accepts on its own.
// A TAP stands for its Ethernet: lwip TAP OWN_IP PEER_IP BOOT_COUNT
//
//   cc lwip.c $(pkg-config --cflags --libs rdma-cep lwip) -o lwip
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <rdma_cep.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <lwip/etharp.h>
#include <lwip/init.h>
#include <lwip/sys.h>
#include <lwip/timeouts.h>
#include <lwip/udp.h>
#include <netif/ethernet.h>

enum { PORT = 7471, QPN = 0x11, STALE_CONNECTION = 10 };
static const uint8_t mac[6] = {2, 0, 0, 0, 0xb0, 1};
static uint8_t memory[RCEP_MEMORY(4, 1)];
static rcep_manager *cm;
static rcep_address own, peer;
static struct udp_pcb *pcb;
static int tap;

// lwIP counts milliseconds in 32 bits, which wrap after 49 days. The manager's time must not.
static uint64_t now(void) {
    static uint64_t total;
    total += (uint32_t)(sys_now() - (uint32_t)total);
    return total * 1000000;
}

static rcep_address address_of(const ip_addr_t *address, uint16_t port) {
    const ip4_addr_t *ip = ip_2_ip4(address);
    return rcep_ipv4(ip4_addr1(ip), ip4_addr2(ip), ip4_addr3(ip), ip4_addr4(ip), port);
}

static void on_datagram(void *unused, struct udp_pcb *to, struct pbuf *buffer, const ip_addr_t *from, u16_t port) {
    uint8_t payload[RCEP_UDP_LEN + 1];
    size_t len = pbuf_copy_partial(buffer, payload, sizeof payload, 0);
    // One that gives RCEP_ERR_NOT_CM would go to the data path.
    rcep_handle_udp(cm, now(), address_of(from, port), address_of(ip_current_dest_addr(), to->local_port), payload, len);
    pbuf_free(buffer), (void)unused;
}

static void send_datagrams(void) {
    rcep_route route;
    // PBUF_RAM leaves room for the headers, so the whole packet is in one piece.
    for (struct pbuf *buffer; (buffer = pbuf_alloc(PBUF_TRANSPORT, RCEP_UDP_LEN, PBUF_RAM)); pbuf_free(buffer)) {
        if (rcep_poll_udp(cm, &route, sizeof route, buffer->payload, buffer->len) <= 0) return (void)pbuf_free(buffer);
        ip_addr_t to;
        IP_ADDR4(&to, route.remote_gid[12], route.remote_gid[13], route.remote_gid[14], route.remote_gid[15]);
        pcb->tos = route.traffic_class;
        udp_sendto(pcb, buffer, &to, RCEP_UDP_PORT);
    }
}

// lwIP has chosen the IP header by now, and the ICRC must agree with it.
static err_t send_packet(struct netif *netif, struct pbuf *packet, const ip4_addr_t *to) {
    rcep_seal(packet->payload, packet->len);
    return etharp_output(netif, packet, to);
}

static err_t send_frame(struct netif *netif, struct pbuf *buffer) {
    uint8_t frame[1518];
    return (void)netif, write(tap, frame, pbuf_copy_partial(buffer, frame, sizeof frame, 0)) < 0 ? ERR_IF : ERR_OK;
}

static void receive_frame(struct netif *netif) {
    uint8_t frame[1518];
    ssize_t len = poll(&(struct pollfd){tap, POLLIN, 0}, 1, 10) == 1 ? read(tap, frame, sizeof frame) : 0;
    struct pbuf *buffer = len > 0 ? pbuf_alloc(PBUF_RAW, len, PBUF_RAM) : NULL;
    if (buffer) pbuf_take(buffer, frame, len), netif->input(buffer, netif);
}

static err_t start_netif(struct netif *netif) {
    netif->output = send_packet, netif->linkoutput = send_frame, netif->mtu = 1500;
    netif->flags = NETIF_FLAG_BROADCAST | NETIF_FLAG_ETHARP | NETIF_FLAG_LINK_UP;
    memcpy(netif->hwaddr, mac, netif->hwaddr_len = sizeof mac);
    return ERR_OK;
}

static rcep_params offer(void) {
    rcep_params params;
    rcep_params_init(&params, sizeof params, QPN);
    params.pdata = "from lwIP", params.pdata_len = 9;
    return params;
}

static void connect_to_peer(void) {
    rcep_params params = offer();
    rcep_cid cid;
    if (rcep_connect(cm, now(), own, peer, &params, &cid) < 0) exit(1);
}

static void on_event(rcep_event event) {
    rcep_params params = offer();
    switch (event.kind) {
    case RCEP_EVENT_REQUEST: rcep_accept(cm, now(), event.cid, &params); break;
    case RCEP_EVENT_REPLY: rcep_confirm(cm, now(), event.cid); break;
    case RCEP_EVENT_ESTABLISHED:
        puts(event.listener ? "accepted" : "connected");
        if (!event.listener) rcep_disconnect(cm, now(), event.cid);
        break;
    case RCEP_EVENT_ENDED:
        printf("ended with outcome %u and reason %u\n", event.outcome, event.reject_reason);
        rcep_destroy(cm, now(), event.cid);
        // The peer still had a connection to this QP from before a reboot, and has now ended it.
        if (!event.listener && event.reject_reason == STALE_CONNECTION) connect_to_peer();
    }
}

static void start_manager(uint32_t boot_count) {
    // With no random source: a secret that each board gets in the factory, and a count that is kept in flash.
    uint8_t seed[16] = "this board's";
    memcpy(seed + 12, &boot_count, sizeof boot_count);
    rcep_config config;
    rcep_cid listener;
    rcep_config_init(&config, sizeof config);
    config.max_connections = 4, config.max_mtu = 1024;
    // The GUID stays the same, so that a peer can tell which of its connections are stale.
    for (size_t at = 0; at < sizeof mac; at++) config.ca_guid = config.ca_guid << 8 | mac[at];
    if (rcep_manager_init(&cm, &config, seed, memory, sizeof memory) < 0 || rcep_listen(cm, own, &listener) < 0) exit(1);
}

int main(int count, char **words) {
    static struct netif netif;
    struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI};
    ip_addr_t ips[2], mask = IPADDR4_INIT_BYTES(255, 255, 255, 0);
    if (count != 5 || !ipaddr_aton(words[2], ips) || !ipaddr_aton(words[3], ips + 1))
        return fputs("usage: lwip TAP OWN_IP PEER_IP BOOT_COUNT\n", stderr), 2;
    strncpy(request.ifr_name, words[1], IFNAMSIZ - 1);
    if (ioctl(tap = open("/dev/net/tun", O_RDWR), TUNSETIFF, &request) < 0) return perror(words[1]), 1;
    setlinebuf(stdout);

    lwip_init();
    netif_set_up(netif_add(&netif, ip_2_ip4(ips), ip_2_ip4(&mask), NULL, NULL, start_netif, ethernet_input));
    udp_bind(pcb = udp_new(), IP4_ADDR_ANY, RCEP_UDP_PORT);
    udp_recv(pcb, on_datagram, NULL);
    own = address_of(ips, PORT), peer = address_of(ips + 1, PORT);
    start_manager(atoi(words[4]));
    for (connect_to_peer();; receive_frame(&netif), sys_check_timeouts()) {
        if (now() >= rcep_next_deadline(cm)) rcep_handle_timeout(cm, now());
        for (rcep_event event; send_datagrams(), rcep_poll_event(cm, &event, sizeof event) == 1;) on_event(event);
    }
}
