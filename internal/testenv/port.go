package sim_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"path"
	"regexp"
	"strconv"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/leaselock/leaselock/internal/memstore"
)

// staleHeader makes a read return the Lease as it was that many writes ago.
const staleHeader = "X-Stale"

var codec = protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)

// clocks says how far each clock on one process's way to the store is ahead of the true time.
type clocks struct{ node, proxy, server time.Duration }

// port serves one process's requests from the store, as HTTP.
//
// All of a bubble shares one clock. So a node's is made to be ahead by moving back every time that it is
// shown, and forward every time that it writes.
type port struct {
	store *memstore.Store
	ahead clocks
	// relay passes on a watch's events, and may delay them or add to them.
	relay func(req *http.Request, events <-chan watch.Event, send func(watch.Event))
}

func (p port) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Request: req, Header: http.Header{
		"Content-Type": {runtime.ContentTypeProtobuf},
		"Date":         {time.Now().Add(p.ahead.server + p.ahead.proxy - p.ahead.node).UTC().Format(http.TimeFormat)},
	}}
	var reply runtime.Object
	var err error
	if query := req.URL.Query(); query.Get("watch") != "true" {
		reply, err = p.serve(req)
	} else if resp.Body, err = p.watch(req); err == nil {
		resp.Header.Set("Content-Type", runtime.ContentTypeProtobuf+";stream=watch")
		return resp, nil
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

func (p port) serve(req *http.Request) (runtime.Object, error) {
	var body []byte
	if req.Body != nil {
		body, _ = io.ReadAll(req.Body)
	}
	query, key := req.URL.Query(), leaseKey(path.Base(req.URL.Path))
	opts := memstore.Options{Manager: query.Get("fieldManager"), DryRun: query.Has("dryRun"), ClockAhead: p.ahead.server}
	switch {
	case req.Method == http.MethodPost:
		lease := &coordinationv1.Lease{}
		decode(body, lease)
		return p.shown(p.store.Create(shifted(lease, p.ahead.node), opts))
	case req.Method == http.MethodPatch:
		return p.shown(p.store.Patch(key, []byte(shiftedText(string(body), p.ahead.node)), opts))
	case req.Method == http.MethodDelete:
		var del metav1.DeleteOptions
		decode(body, &del)
		return &metav1.Status{TypeMeta: metav1.TypeMeta{Kind: "Status", APIVersion: "v1"}, Status: metav1.StatusSuccess}, p.store.Delete(key, del.Preconditions)
	case key.Name == "leases":
		list := &coordinationv1.LeaseList{TypeMeta: metav1.TypeMeta{Kind: "LeaseList", APIVersion: coordinationv1.SchemeGroupVersion.String()}}
		for _, lease := range p.store.List(key.Namespace, labels.Everything()) {
			list.Items = append(list.Items, *shifted(&lease, -p.ahead.node))
		}
		return list, nil
	}
	writesAgo, _ := strconv.Atoi(req.Header.Get(staleHeader))
	return p.shown(p.store.Get(key, writesAgo))
}

func (p port) shown(lease *coordinationv1.Lease, err error) (runtime.Object, error) {
	if err != nil {
		return nil, err
	}
	return shifted(lease, -p.ahead.node), nil
}

func (p port) watch(req *http.Request) (io.ReadCloser, error) {
	query := req.URL.Query()
	events, err := p.store.Watch(req.Context(), namespace, metav1.ListOptions{
		FieldSelector: query.Get("fieldSelector"), LabelSelector: query.Get("labelSelector"), ResourceVersion: query.Get("resourceVersion"),
	})
	if err != nil {
		return nil, err
	}
	reader, writer := io.Pipe()
	go func() {
		defer writer.Close()
		p.relay(req, events, func(e watch.Event) {
			lease := shifted(e.Object.(*coordinationv1.Lease), -p.ahead.node)
			data, err := (&metav1.WatchEvent{Type: string(e.Type), Object: runtime.RawExtension{Raw: encode(lease)}}).Marshal()
			if err != nil {
				panic(err)
			}
			// The write fails once the reader has gone.
			_, _ = writer.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...)) //nolint:gosec // A Lease is small.
		})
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
	if lease = &shallow; by != 0 {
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

// times matches a bubble's times, as Unix microseconds or as in a spec.
var times = regexp.MustCompile(`\b946\d{12}\b|(?:1999|2000)-[-T:\d]{14}\.\d{6}Z`)

func shiftedText(text string, by time.Duration) string {
	if by == 0 {
		return text
	}
	return times.ReplaceAllStringFunc(text, func(found string) string {
		if micros, err := strconv.ParseInt(found, 10, 64); err == nil {
			return strconv.FormatInt(micros+by.Microseconds(), 10)
		}
		t, _ := time.Parse(metav1.RFC3339Micro, found)
		return t.Add(by).Format(metav1.RFC3339Micro)
	})
}
