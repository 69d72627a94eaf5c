package backend

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync"
	"time"

	"github.com/leaselock/leaselock/internal/store"
)

const (
	// minRedial is the shortest time between two changes of connection, however many holds ask for one.
	minRedial = 250 * time.Millisecond
	// retireTimeout limits the wait for a request that retires a connection to be written.
	retireTimeout = 50 * time.Millisecond
)

var errNotKubernetes = errors.New("the reply is not the API server's: check the proxy or load balancer in front of it")

// connection is the http.RoundTripper of a Store that has a client of its own. It leaves a connection that
// has gone silent, which client-go would do only after 45 s.
type connection struct {
	next http.RoundTripper

	mu                 sync.Mutex
	answered, redialed time.Time
	silent             bool
}

func (c *connection) suspect(sent time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.answered.After(sent) && time.Since(c.redialed) >= minRedial {
		c.silent, c.redialed = true, time.Now()
	}
}

func (c *connection) RoundTrip(req *http.Request) (*http.Response, error) {
	c.mu.Lock()
	silent := c.silent
	c.silent = false
	c.mu.Unlock()
	if silent && req.URL.Scheme == "https" { // Without TLS there is no HTTP/2, and no shared connection.
		c.retire(req)
	}
	resp, err := c.next.RoundTrip(req)
	if err == nil {
		c.mu.Lock()
		c.answered = time.Now()
		c.mu.Unlock()
	}
	return resp, err
}

// retire takes the current HTTP/2 connection out of the pool. A request marked Close does that as soon as it
// is written, answered or not, and leaves the requests in flight to finish.
func (c *connection) retire(like *http.Request) {
	ctx, cancel := context.WithTimeout(like.Context(), retireTimeout)
	defer cancel()
	last := like.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteHeaders: cancel}))
	last.Method, last.Close, last.Body, last.GetBody, last.ContentLength = http.MethodHead, true, nil, nil, 0
	last.URL.Path, last.URL.RawPath, last.URL.RawQuery = "/livez", "", ""
	if resp, err := c.next.RoundTrip(last); err == nil {
		_ = resp.Body.Close()
	}
}

// WrappedRoundTripper lets client-go reach the transport underneath.
func (c *connection) WrappedRoundTripper() http.RoundTripper { return c.next }

// replyReader is the http.RoundTripper that looks at replies before client-go does. It feeds the clock, and
// refuses a web page in the place of a success, since client-go does not read the reply to a delete.
type replyReader struct {
	next  http.RoundTripper
	store *store.Store
}

func (r replyReader) RoundTrip(req *http.Request) (*http.Response, error) {
	sent := time.Now()
	resp, err := r.next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	success := resp.StatusCode < http.StatusMultipleChoices
	page := strings.HasPrefix(resp.Header.Get("Content-Type"), "text/")
	if success && page {
		_ = resp.Body.Close()
		return nil, errNotKubernetes
	}
	if !page && (success || resp.StatusCode == http.StatusNotFound) {
		if date, err := http.ParseTime(resp.Header.Get("Date")); err == nil {
			r.store.NoteDate(date, sent)
		}
	}
	return resp, nil
}

// WrappedRoundTripper lets client-go reach the transport underneath.
func (r replyReader) WrappedRoundTripper() http.RoundTripper { return r.next }
