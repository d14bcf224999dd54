// Connects to 127.0.0.1:7471, and prints the reply's private data.
#include <rdma_cep.h>
#include <stdio.h>

int main(void) {
    char text[RCEP_MAX_PDATA + 1] = "";
    rcep_address local = rcep_ipv4(127, 0, 0, 2, 50000), peer = rcep_ipv4(127, 0, 0, 1, 7471);
    rcep_manager *cm = NULL;
    rcep_params params;
    rcep_event event;
    rcep_cid cid;
    rcep_params_init(&params, sizeof params, 17);
    params.pdata = "hello";
    params.pdata_len = 5;
    if (rcep_open(&cm, RCEP_VIA_UDP, local, NULL) < 0 || rcep_connect(cm, 0, local, peer, &params, &cid) < 0)
        return fprintf(stderr, "%s\n", rcep_last_error(cm, text, sizeof text)), 1;

    while (rcep_poll_event(cm, &event, sizeof event) == 0)
        if (rcep_process(cm, -1) < 0) return 1;
    if (event.kind != RCEP_EVENT_REPLY)
        return fprintf(stderr, "outcome %d, reason %d\n", event.outcome, event.reject_reason), 1;
    rcep_confirm(cm, 0, cid);
    rcep_get_pdata(cm, cid, text, RCEP_MAX_PDATA);
    puts(text);
    return rcep_close(cm);
}
