package backend

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/leaselock/leaselock/internal/store"
)

// host is never dialled: each test answers in the transport.
const host = "https://api.invalid"

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func reply(status int, header http.Header) *http.Response {
	return &http.Response{StatusCode: status, Header: header, Body: io.NopCloser(strings.NewReader(""))}
}

type callersWrapper struct{ client.Client }

func TestWhichClientsArePlainAndWhichAreReal(t *testing.T) {
	bare, err := client.New(&rest.Config{Host: host}, client.Options{})
	if err != nil {
		t.Fatal(err)
	}
	for name, c := range map[string]struct {
		client          client.Client
		isPlain, isReal bool
	}{
		"bare":                        {bare, true, true},
		"namespaced":                  {client.NewNamespacedClient(bare, "x"), true, true},
		"two of the library's own":    {client.WithFieldOwner(client.NewDryRunClient(bare), "x"), true, true},
		"the caller's wrapper":        {callersWrapper{bare}, false, true},
		"the caller's, further in":    {client.WithFieldOwner(&callersWrapper{bare}, "x"), false, true},
		"a mock that embeds nothing":  {callersWrapper{}, false, false},
		"a mock in a library wrapper": {client.NewDryRunClient(callersWrapper{}), false, false},
	} {
		if isPlain(c.client) != c.isPlain || IsReal(c.client) != c.isReal {
			t.Errorf("%s: plain is %t, and real is %t", name, isPlain(c.client), IsReal(c.client))
		}
	}
}

func TestADryRunThatAWrapperAddsIsFoundInEitherOrder(t *testing.T) {
	asked := []string{metav1.DryRunAll}
	for name, c := range map[string]struct {
		before, after []client.PatchOption
		asked         []string
		want          error
	}{
		"none":      {},
		"before":    {before: []client.PatchOption{client.DryRunAll}, want: store.ErrDryRun},
		"after":     {after: []client.PatchOption{client.DryRunAll}, want: store.ErrDryRun},
		"asked for": {before: []client.PatchOption{client.DryRunAll}, asked: asked},
	} {
		spy := &dryRunSpy{}
		(&client.PatchOptions{}).ApplyOptions(slices.Concat(c.before, []client.PatchOption{spy}, c.after))
		if got := spy.verdict(nil, c.asked); !errors.Is(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestForConfigSpeaksProtobufUnlessAskedForJSON(t *testing.T) {
	const json, protobuf = runtime.ContentTypeJSON, runtime.ContentTypeProtobuf
	for _, c := range []struct {
		given rest.ContentConfig
		want  string
	}{
		{rest.ContentConfig{}, protobuf},
		{rest.ContentConfig{ContentType: json}, json},
		{rest.ContentConfig{AcceptContentTypes: json}, json},
		{rest.ContentConfig{ContentType: protobuf, AcceptContentTypes: json}, protobuf},
	} {
		var preferred string
		s, err := ForConfig(&rest.Config{
			Host: host, ContentConfig: c.given,
			Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
				preferred, _, _ = strings.Cut(req.Header.Get("Accept"), ",")
				return nil, io.ErrClosedPipe
			}),
		})
		if err != nil {
			t.Fatal(err)
		}
		_, err = s.Get(t.Context(), types.NamespacedName{Namespace: "default", Name: "pool"})
		if !errors.Is(err, io.ErrClosedPipe) || preferred != c.want {
			t.Errorf("%+v: asked for %s, and got %v", c.given, preferred, err)
		}
	}
}

func TestWhichRepliesAreBelieved(t *testing.T) {
	for _, c := range []struct {
		status      int
		contentType string
		want        error
		setsClock   bool
	}{
		{http.StatusOK, runtime.ContentTypeJSON, nil, true},
		{http.StatusNotFound, runtime.ContentTypeJSON, nil, true},
		{http.StatusServiceUnavailable, runtime.ContentTypeJSON, nil, false},
		{http.StatusNotFound, "text/html", nil, false},
		{http.StatusOK, "text/html", errNotKubernetes, false},
	} {
		s := store.New(nil)
		header := http.Header{"Content-Type": {c.contentType}, "Date": {time.Now().UTC().Format(http.TimeFormat)}}
		reader := replyReader{store: s, next: transportFunc(func(*http.Request) (*http.Response, error) {
			return reply(c.status, header), nil
		})}
		err := get(t.Context(), reader)
		if !errors.Is(err, c.want) || s.Now().Checked != c.setsClock {
			t.Errorf("%+v: got %v, and the clock is checked: %t", c, err, s.Now().Checked)
		}
	}
}

func get(ctx context.Context, through http.RoundTripper) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, host, nil)
	if err != nil {
		return err
	}
	resp, err := through.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

func TestAConnectionIsRetiredOnlyAfterSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		retired := 0
		line := &connection{next: transportFunc(func(req *http.Request) (*http.Response, error) {
			if req.Close {
				retired++
			}
			return reply(http.StatusOK, nil), nil
		})}
		// Each row goes on from the one before, which ended with an answer.
		for _, c := range []struct {
			name           string
			pause, sentAgo time.Duration
			want           int
		}{
			{"nothing was answered since", time.Minute, time.Second, 1},
			{"the connection is new", minRedial / 2, 0, 1},
			{"a later request was answered", time.Second, 2 * time.Second, 1},
			{"silent again", time.Minute, time.Second, 2},
		} {
			time.Sleep(c.pause)
			line.suspect(time.Now().Add(-c.sentAgo))
			if err := get(t.Context(), line); err != nil || retired != c.want {
				t.Fatalf("%s: retired %d connections, want %d; %v", c.name, retired, c.want, err)
			}
		}
	})
}
