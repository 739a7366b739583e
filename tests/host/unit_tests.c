/* The framed lines are those of the examples in docs/protocol.md. */
#undef NDEBUG
#include <assert.h>
#include <string.h>

#include "pdaf_host.h"

static pdaf_host host;
static char sent[PDAF_MAX_LINE_BYTES + 1], event[PDAF_MAX_LINE_BYTES];
static unsigned send_count;

static void record_bytes(void *context, const char *bytes, size_t count) {
    assert(context == &host && count <= PDAF_MAX_LINE_BYTES);
    memcpy(sent, bytes, count);
    sent[count] = '\0';
    send_count++;
}

static void record_event(void *context, const char *text) {
    assert(context == &host);
    strcpy(event, text);
}

static void receive_bytewise(const char *text) {
    for (; *text; text++) pdaf_receive_bytes(&host, text, 1);
}

static void reset_host(void) {
    pdaf_init(&host, (pdaf_callbacks){record_bytes, record_event, &host});
    send_count = 0;
}

static void test_reply_among_events_echoes_and_stale_replies(void) {
    reset_host();
    assert(pdaf_send_request(&host, "ID", 100, 0) == PDAF_PENDING);
    assert(strcmp(sent, "$1 ID*E74F\n") == 0);
    assert(pdaf_send_request(&host, "STATUS", 100, 0) == PDAF_INVALID);
    receive_bytewise("$1 ID*E74F\n$2 OK*27DA\n$0 EVT LENS lens=525 dioptres=2.500*E72F\r\n");
    assert(pdaf_poll(&host, 1) == PDAF_PENDING && send_count == 1);
    assert(strcmp(event, "LENS lens=525 dioptres=2.500") == 0);
    receive_bytewise("noise$1 OK*BC06\n");
    assert(pdaf_poll(&host, 2) == PDAF_OK && *pdaf_get_reply(&host) == '\0');
}

static void test_retries_and_timeout_across_clock_wrap(void) {
    uint32_t now_ms = UINT32_MAX - 150;
    reset_host();
    pdaf_send_request(&host, "ID", 100, now_ms);
    receive_bytewise("$1 OK*0000\n");
    assert(pdaf_poll(&host, now_ms) == PDAF_PENDING && send_count == 2 && host.damaged_count == 1);
    receive_bytewise("$0 ERR FRAME*CC3C\n");
    assert(pdaf_poll(&host, now_ms) == PDAF_PENDING && send_count == 3);
    for (int attempt = 1; attempt < 5; attempt++) {
        assert(pdaf_poll(&host, now_ms + 99) == PDAF_PENDING);
        assert(pdaf_poll(&host, now_ms += 100) == PDAF_PENDING);
    }
    assert(pdaf_poll(&host, now_ms + 100) == PDAF_TIMEOUT);
    assert(send_count == 7 && strcmp(sent, "$1 ID*E74F\n") == 0);
}

static void test_endless_noise_ends_in_a_timeout(void) {
    uint32_t state = 1, now_ms = 0;
    reset_host();
    pdaf_send_request(&host, "ID", 100, 0);
    while (pdaf_poll(&host, ++now_ms) == PDAF_PENDING) {
        for (int i = 0; i < 600; i++) {
            char byte = (char)((state = state * 1664525u + 1013904223u) >> 24);
            pdaf_receive_bytes(&host, &byte, 1);
        }
    }
    assert(pdaf_poll(&host, now_ms) == PDAF_TIMEOUT && now_ms < 1000);
}

static void test_longest_lines_and_sequence_wrap(void) {
    char text[PDAF_MAX_LINE_BYTES] = "";
    uint8_t bytes[PDAF_MAX_UPLOAD_CHUNK_BYTES + 1] = {'A', 'B', 'C', 'D'};
    reset_host();
    host.sequence = 65534;
    assert(pdaf_send_request(&host, "A*B", 100, 0) == PDAF_INVALID);
    assert(pdaf_send_request(&host, memset(text, 'A', 244), 100, 0) == PDAF_INVALID);
    assert(pdaf_send_request(&host, text + 1, 100, 0) == PDAF_PENDING && strlen(sent) == 256);
    host.result = PDAF_OK;
    assert(pdaf_send_upload_chunk(&host, 0, bytes, sizeof bytes, 100, 0) == PDAF_INVALID);
    pdaf_send_upload_chunk(&host, 7, bytes, 4, 100, 0);
    assert(strncmp(sent, "$1 UPLOAD data 7 QUJDRA==*", 26) == 0);
    reset_host();
    host.sequence = 65534;
    pdaf_send_upload_chunk(&host, 8u << 20, bytes, sizeof bytes - 1, 100, 0);
    assert(send_count == 1 && pdaf_update_crc32(0, (const uint8_t *)"123456789", 9) == 0xCBF43926u);
}

static void test_value_parsing(void) {
    const char *text = "lens_crc=3 lens=525 shift=- limits=-0.500,18.062 frame=4294967295";
    char word[4];
    uint32_t count;
    int32_t value;
    assert(pdaf_get_unsigned(text, "lens", &count) && count == 525);
    assert(pdaf_get_unsigned(text, "frame", &count) && count == UINT32_MAX);
    assert(!pdaf_get_unsigned(text, "crc", &count) && !pdaf_get_unsigned(text, "shift", &count));
    assert(pdaf_get_thousandths(text, "limits", 0, &value) && value == -500);
    assert(pdaf_get_thousandths(text, "limits", 1, &value) && value == 18062);
    assert(!pdaf_get_thousandths(text, "limits", 2, &value));
    assert(!pdaf_get_thousandths(text, "shift", 0, &value));
    assert(pdaf_get_text(text, "lens", word, sizeof word) && strcmp(word, "525") == 0);
    assert(!pdaf_get_text(text, "limits", word, sizeof word));
}

int main(void) {
    test_reply_among_events_echoes_and_stale_replies();
    test_retries_and_timeout_across_clock_wrap();
    test_endless_noise_ends_in_a_timeout();
    test_longest_lines_and_sequence_wrap();
    test_value_parsing();
    return 0;
}
