package testenv

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

// A Call is one request for Leases, on its way to the server.
type Call struct {
	Verb string // as RBAC has it
	Body []byte
	Req  *http.Request

	next http.RoundTripper
}

// Send passes the request on. It may be called any number of times.
func (c Call) Send() (*http.Response, error) { return c.send(c.Req.Context()) }

// Land passes the request on even if its sender has given up, and throws the reply away.
func (c Call) Land() {
	if resp, err := c.send(context.WithoutCancel(c.Req.Context())); err == nil {
		_ = resp.Body.Close()
	}
}

// Swallow neither passes the request on nor answers it, and returns once its sender has given up.
func (c Call) Swallow() (*http.Response, error) {
	<-c.Req.Context().Done()
	return nil, c.Req.Context().Err()
}

func (c Call) send(ctx context.Context) (*http.Response, error) {
	req := c.Req.Clone(ctx)
	if c.Body != nil {
		req.Body = io.NopCloser(bytes.NewReader(c.Body))
	}
	return c.next.RoundTrip(req)
}

// Writes reports whether the call could change a Lease.
func (c Call) Writes() bool { return c.Req.Method != http.MethodGet }

// Fail answers in the server's place with err's status.
func (c Call) Fail(err interface{ Status() metav1.Status }) (*http.Response, error) {
	status := err.Status()
	status.Kind, status.APIVersion = "Status", "v1"
	body, marshalErr := json.Marshal(status)
	return &http.Response{
		StatusCode: int(status.Code),
		Header:     http.Header{"Content-Type": {"application/json"}},
		Body:       io.NopCloser(bytes.NewReader(body)),
		Request:    c.Req,
	}, marshalErr
}

// Answer answers in plain text, as a proxy would.
func (c Call) Answer(code int, text string) (*http.Response, error) {
	return &http.Response{
		StatusCode: code, Header: http.Header{"Content-Type": {"text/plain"}},
		Body: io.NopCloser(strings.NewReader(text)), Request: c.Req,
	}, nil
}

// A Hook stands between a client and the server.
type Hook func(Call) (*http.Response, error)

// A Tap counts a client's requests for Leases, and lets a test interfere with them.
type Tap struct {
	mu     sync.Mutex
	counts map[string]int
	hook   Hook
}

// Wrap returns a copy of cfg whose requests pass through the Tap.
func (t *Tap) Wrap(cfg *rest.Config) *rest.Config {
	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return tapped{t, next} })
	return cfg
}

// Set puts hook in the way of later requests. Nil takes it away.
func (t *Tap) Set(hook Hook) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hook = hook
}

// Once puts hook in the way of the next request with this verb.
func (t *Tap) Once(verb string, hook Hook) {
	var once sync.Once
	t.Set(func(c Call) (*http.Response, error) {
		do := Call.Send
		if c.Verb == verb {
			once.Do(func() { do = hook })
		}
		return do(c)
	})
}

// Count returns the number of requests so far with any of these verbs, or of all if none is given.
func (t *Tap) Count(verbs ...string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(verbs) == 0 {
		verbs = []string{"get", "list", "watch", "create", "patch", "update", "delete"}
	}
	n := 0
	for _, verb := range verbs {
		n += t.counts[verb]
	}
	return n
}

// Writes returns the number of requests so far that could change a Lease.
func (t *Tap) Writes() int { return t.Count("create", "patch", "update", "delete") }

type tapped struct {
	tap  *Tap
	next http.RoundTripper
}

func (t tapped) RoundTrip(req *http.Request) (*http.Response, error) {
	if !strings.Contains(req.URL.Path, "/leases") {
		return t.next.RoundTrip(req)
	}
	call := Call{Verb: verbOf(req), Req: req, next: t.next}
	t.tap.mu.Lock()
	if t.tap.counts == nil {
		t.tap.counts = map[string]int{}
	}
	t.tap.counts[call.Verb]++
	hook := t.tap.hook
	t.tap.mu.Unlock()
	if hook == nil {
		return t.next.RoundTrip(req)
	}
	if req.Body != nil {
		defer req.Body.Close()
		var err error
		if call.Body, err = io.ReadAll(req.Body); err != nil {
			return nil, err
		}
	}
	return hook(call)
}

func verbOf(req *http.Request) string {
	switch {
	case req.Method == http.MethodPost:
		return "create"
	case req.Method == http.MethodPut:
		return "update"
	case req.URL.Query().Get("watch") == "true":
		return "watch"
	case strings.HasSuffix(req.URL.Path, "/leases"):
		return "list"
	}
	return strings.ToLower(req.Method)
}
