package testenv

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/leaselock/leaselock/internal/memstore"
)

// StaleHeader makes a read return the Lease as it was that many writes ago.
const StaleHeader = "X-Stale"

var codec = protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)

// Clocks says how far each clock on one process's way to the store is ahead of the true time.
type Clocks struct{ Node, Proxy, Server time.Duration }

// A Port serves one process's requests for Leases from a store in memory, as HTTP, so that tests of time and
// order can run under testing/synctest.
//
// All of a bubble shares one clock. So a node's is made to be ahead by moving back every time that it is
// shown, and forward every time that it writes.
type Port struct {
	Store *memstore.Store
	Ahead Clocks
	// Relay, if set, passes on a watch's events, and may delay them or add to them.
	Relay func(req *http.Request, events <-chan watch.Event, send func(watch.Event))
}

// Config returns a config whose requests go to the Port.
func (p Port) Config() *rest.Config {
	return &rest.Config{
		Host: "http://memory.invalid", QPS: -1, Transport: p, ContentConfig: rest.ContentConfig{
			ContentType: runtime.ContentTypeProtobuf,
		},
	}
}

// RoundTrip implements http.RoundTripper.
func (p Port) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Request: req, Header: http.Header{
		"Content-Type": {runtime.ContentTypeProtobuf},
		"Date":         {time.Now().Add(p.Ahead.Server + p.Ahead.Proxy - p.Ahead.Node).UTC().Format(http.TimeFormat)},
	}}
	var reply runtime.Object
	var err error
	if req.URL.Query().Get("watch") == "true" {
		resp.Body, err = p.watch(req)
		if err == nil {
			resp.Header.Set("Content-Type", runtime.ContentTypeProtobuf+";stream=watch")
			return resp, nil
		}
	} else {
		reply, err = p.serve(req)
	}
	if failure := (*apierrors.StatusError)(nil); errors.As(err, &failure) {
		failure.ErrStatus.Kind, failure.ErrStatus.APIVersion = "Status", "v1"
		reply, resp.StatusCode = &failure.ErrStatus, int(failure.ErrStatus.Code)
	} else if err != nil {
		panic(err)
	}
	resp.Body = io.NopCloser(bytes.NewReader(encode(reply)))
	return resp, nil
}

func (p Port) serve(req *http.Request) (runtime.Object, error) {
	var body []byte
	if req.Body != nil {
		body, _ = io.ReadAll(req.Body)
	}
	query, key := req.URL.Query(), keyIn(req)
	opts := memstore.Options{
		Manager: cmp.Or(query.Get("fieldManager"), "test"), DryRun: query.Has("dryRun"), ClockAhead: p.Ahead.Server,
	}
	switch {
	case req.Method == http.MethodPost:
		lease := &coordinationv1.Lease{}
		decode(body, lease)
		return p.shown(p.Store.Create(shifted(lease, p.Ahead.Node), opts))
	case req.Method == http.MethodPut:
		lease := &coordinationv1.Lease{}
		decode(body, lease)
		return p.shown(p.Store.Edit(key, opts, func(stored *coordinationv1.Lease) error {
			if stored.ResourceVersion != lease.ResourceVersion {
				return apierrors.NewConflict(coordinationv1.Resource("leases"), key.Name, errors.New("it has changed"))
			}
			*stored = *shifted(lease, p.Ahead.Node)
			return nil
		}))
	case req.Method == http.MethodPatch:
		return p.shown(p.Store.Patch(key, []byte(shiftedText(string(body), p.Ahead.Node)), opts))
	case req.Method == http.MethodDelete:
		var del metav1.DeleteOptions
		decode(body, &del)
		return &metav1.Status{TypeMeta: metav1.TypeMeta{
			Kind: "Status", APIVersion: "v1",
		}, Status: metav1.StatusSuccess}, p.Store.Delete(key, del.Preconditions)
	case key.Name == "":
		list := &coordinationv1.LeaseList{
			TypeMeta: metav1.TypeMeta{Kind: "LeaseList", APIVersion: coordinationv1.SchemeGroupVersion.String()},
		}
		selector, err := labels.Parse(query.Get("labelSelector"))
		if err != nil {
			return nil, err
		}
		for _, lease := range p.Store.List(key.Namespace, selector) {
			list.Items = append(list.Items, *shifted(&lease, -p.Ahead.Node))
		}
		return list, nil
	}
	writesAgo, _ := strconv.Atoi(req.Header.Get(StaleHeader))
	return p.shown(p.Store.Get(key, writesAgo))
}

func keyIn(req *http.Request) types.NamespacedName {
	_, rest, _ := strings.Cut(req.URL.Path, "/namespaces/")
	namespace, name, _ := strings.Cut(rest, "/leases")
	return types.NamespacedName{Namespace: namespace, Name: strings.TrimPrefix(name, "/")}
}

func (p Port) shown(lease *coordinationv1.Lease, err error) (runtime.Object, error) {
	if err != nil {
		return nil, err
	}
	return shifted(lease, -p.Ahead.Node), nil
}

func (p Port) watch(req *http.Request) (io.ReadCloser, error) {
	query := req.URL.Query()
	events, err := p.Store.Watch(req.Context(), keyIn(req).Namespace, metav1.ListOptions{
		FieldSelector: query.Get("fieldSelector"), LabelSelector: query.Get("labelSelector"),
		ResourceVersion: query.Get("resourceVersion"),
	})
	if err != nil {
		return nil, err
	}
	reader, writer := io.Pipe()
	go func() {
		defer writer.Close()
		send := func(e watch.Event) {
			lease := shifted(e.Object.(*coordinationv1.Lease), -p.Ahead.Node)
			data, err := (&metav1.WatchEvent{
				Type: string(e.Type), Object: runtime.RawExtension{Raw: encode(lease)},
			}).Marshal()
			if err != nil {
				panic(err)
			}
			// The write fails once the reader has gone.
			//nolint:gosec // A Lease is small.
			_, _ = writer.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...))
		}
		if p.Relay != nil {
			p.Relay(req, events, send)
		}
		for e := range events {
			send(e)
		}
	}()
	return reader, nil
}

func encode(obj runtime.Object) []byte {
	data, err := runtime.Encode(codec, obj)
	if err != nil {
		panic(err)
	}
	return data
}

func decode(data []byte, into runtime.Object) {
	if _, _, err := codec.Decode(data, nil, into); err != nil {
		panic(err)
	}
}

// shifted returns a copy of lease with all its times moved.
func shifted(lease *coordinationv1.Lease, by time.Duration) *coordinationv1.Lease {
	shallow := *lease
	lease = &shallow
	if by != 0 {
		lease = lease.DeepCopy()
		for _, t := range []*metav1.MicroTime{lease.Spec.AcquireTime, lease.Spec.RenewTime} {
			if t != nil {
				t.Time = t.Add(by)
			}
		}
		for _, entry := range lease.ManagedFields {
			entry.Time.Time = entry.Time.Add(by)
		}
		for key, value := range lease.Annotations {
			lease.Annotations[key] = shiftedText(value, by)
		}
	}
	lease.Kind, lease.APIVersion = "Lease", coordinationv1.SchemeGroupVersion.String()
	return lease
}

// shiftedText moves the times in a patch or an annotation. In a bubble they begin with one of these.
func shiftedText(text string, by time.Duration) string {
	if by == 0 {
		return text
	}
	const microsDigits, specTimeLength = len("946684800000000"), len("2000-01-01T00:00:00.000000Z")
	out := []byte(text)
	for i := 0; i+microsDigits <= len(text); i++ {
		switch rest := text[i:]; {
		case strings.HasPrefix(rest, "946") && (i == 0 || strings.IndexByte(` :"`, text[i-1]) >= 0):
			if micros, err := strconv.ParseInt(rest[:microsDigits], 10, 64); err == nil {
				copy(out[i:], strconv.FormatInt(micros+by.Microseconds(), 10))
			}
		case (strings.HasPrefix(rest, "2000-") || strings.HasPrefix(rest, "1999-")) && len(rest) >= specTimeLength:
			if t, err := time.Parse(metav1.RFC3339Micro, rest[:specTimeLength]); err == nil {
				copy(out[i:], t.Add(by).Format(metav1.RFC3339Micro))
			}
		}
	}
	return string(out)
}
