package sim_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
)

// staleHeader makes a read return the Lease as it was that many writes ago.
const staleHeader = "X-Stale"

var (
	leases = coordinationv1.Resource("leases")
	codec  = protobuf.NewSerializer(scheme.Scheme, scheme.Scheme)
)

// server keeps Leases as kube-apiserver does, in memory: UIDs, one rising resourceVersion, JSON Patch,
// delete preconditions, times in managedFields, and watches.
type server struct {
	mu       sync.Mutex
	revision int
	history  map[string][]change // by name
	changed  chan struct{}       // closed and replaced at each write
	watches  int                 // now open
}

type change struct {
	revision int
	lease    *coordinationv1.Lease
	deleted  bool
}

func newServer() *server {
	return &server{history: map[string][]change{}, changed: make(chan struct{})}
}

// port is one client's way to the server. All of a bubble shares one clock, so a client's is made to be
// ahead by moving back every time that it is shown, and forward every time that it writes.
type port struct {
	*server
	ahead time.Duration
}

func (p port) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Request: req, Header: http.Header{
		"Content-Type": {runtime.ContentTypeProtobuf},
		"Date":         {time.Now().Add(-p.ahead).UTC().Format(http.TimeFormat)},
	}}
	if req.URL.Query().Get("watch") == "true" {
		resp.Header.Set("Content-Type", runtime.ContentTypeProtobuf+";stream=watch")
		resp.Body = p.watch(req)
		return resp, nil
	}
	var reply runtime.Object
	lease, err := p.serve(req)
	if failure := (*apierrors.StatusError)(nil); errors.As(err, &failure) {
		failure.ErrStatus.Kind, failure.ErrStatus.APIVersion = "Status", "v1"
		reply, resp.StatusCode = &failure.ErrStatus, int(failure.ErrStatus.Code)
	} else if err != nil {
		panic(err)
	} else {
		reply = shifted(lease, -p.ahead)
	}
	resp.Body = io.NopCloser(bytes.NewReader(encode(reply)))
	return resp, nil
}

func encode(obj runtime.Object) []byte {
	data, err := runtime.Encode(codec, obj)
	if err != nil {
		panic(err)
	}
	return data
}

func shifted(lease *coordinationv1.Lease, by time.Duration) *coordinationv1.Lease {
	lease = lease.DeepCopy()
	lease.Kind, lease.APIVersion = "Lease", coordinationv1.SchemeGroupVersion.String()
	for _, t := range []*metav1.MicroTime{lease.Spec.AcquireTime, lease.Spec.RenewTime} {
		if t != nil {
			t.Time = t.Add(by)
		}
	}
	for _, entry := range lease.ManagedFields {
		entry.Time.Time = entry.Time.Add(by)
	}
	return lease
}

func (p port) serve(req *http.Request) (*coordinationv1.Lease, error) {
	var body []byte
	if req.Body != nil {
		body, _ = io.ReadAll(req.Body)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	manager := req.URL.Query().Get("fieldManager")
	if req.Method == http.MethodPost {
		return p.create(body, manager)
	}
	name := path.Base(req.URL.Path)
	back, _ := strconv.Atoi(req.Header.Get(staleHeader))
	lease := p.find(name, back)
	switch {
	case lease == nil:
		return nil, apierrors.NewNotFound(leases, name)
	case req.Method == http.MethodPatch:
		return p.patch(lease, body, manager)
	case req.Method == http.MethodDelete:
		return lease, p.delete(lease, body)
	}
	return lease, nil
}

func (s *server) find(name string, back int) *coordinationv1.Lease {
	if i := len(s.history[name]) - 1 - back; i >= 0 && !s.history[name][i].deleted {
		return s.history[name][i].lease
	}
	return nil
}

func (p port) create(body []byte, manager string) (*coordinationv1.Lease, error) {
	lease := &coordinationv1.Lease{}
	if _, _, err := codec.Decode(body, nil, lease); err != nil {
		return nil, err
	}
	if p.find(lease.Name, 0) != nil {
		return nil, apierrors.NewAlreadyExists(leases, lease.Name)
	}
	lease.UID = types.UID("uid-" + strconv.Itoa(p.revision))
	return p.commit(track(shifted(lease, p.ahead), manager), false), nil
}

func (p port) patch(lease *coordinationv1.Lease, body []byte, manager string) (*coordinationv1.Lease, error) {
	patch, patchErr := jsonpatch.DecodePatch(body)
	doc, docErr := json.Marshal(shifted(lease, -p.ahead))
	if err := errors.Join(patchErr, docErr); err != nil {
		return nil, err
	}
	doc, err := patch.Apply(doc)
	if err != nil {
		return nil, apierrors.NewGenericServerResponse(http.StatusUnprocessableEntity, "", leases, "", "", 0, false)
	}
	lease = &coordinationv1.Lease{}
	if err := json.Unmarshal(doc, lease); err != nil {
		return nil, err
	}
	return p.commit(track(shifted(lease, p.ahead), manager), false), nil
}

func (s *server) delete(lease *coordinationv1.Lease, body []byte) error {
	var opts metav1.DeleteOptions
	if _, _, err := codec.Decode(body, nil, &opts); err != nil {
		return err
	}
	if pre := opts.Preconditions; pre != nil &&
		(pre.UID != nil && *pre.UID != lease.UID || pre.ResourceVersion != nil && *pre.ResourceVersion != lease.ResourceVersion) {
		return apierrors.NewConflict(leases, lease.Name, errors.New("precondition failed"))
	}
	s.commit(lease.DeepCopy(), true)
	return nil
}

// track updates managedFields. Only the library writes here, so a manager's name tells what it owns.
func track(lease *coordinationv1.Lease, manager string) *coordinationv1.Lease {
	const queueManager = "leaselock-queue"
	queued := false
	for key := range lease.Annotations {
		queued = queued || strings.HasPrefix(key, "leaselock/queue-")
	}
	fields := &metav1.FieldsV1{}
	if manager == queueManager {
		_ = fields.UnmarshalJSON([]byte(`{"f:metadata":{}}`))
	} else {
		_ = fields.UnmarshalJSON([]byte(`{"f:spec":{}}`))
	}
	entries := slices.DeleteFunc(lease.ManagedFields, func(e metav1.ManagedFieldsEntry) bool { return e.Manager == manager })
	entries = append(entries, metav1.ManagedFieldsEntry{Manager: manager, Time: &metav1.Time{Time: time.Now().Truncate(time.Second)}, FieldsV1: fields})
	lease.ManagedFields = slices.DeleteFunc(entries, func(e metav1.ManagedFieldsEntry) bool { return e.Manager == queueManager && !queued })
	return lease
}

func (s *server) commit(lease *coordinationv1.Lease, deleted bool) *coordinationv1.Lease {
	s.revision++
	lease.ResourceVersion = strconv.Itoa(s.revision)
	s.history[lease.Name] = append(s.history[lease.Name], change{s.revision, lease, deleted})
	close(s.changed)
	s.changed = make(chan struct{})
	return lease
}

// watch streams changes after the request's resourceVersion. From "0" it starts with the Lease as it is.
func (p port) watch(req *http.Request) io.ReadCloser {
	name := strings.TrimPrefix(req.URL.Query().Get("fieldSelector"), "metadata.name=")
	after, _ := strconv.Atoi(req.URL.Query().Get("resourceVersion"))
	p.mu.Lock()
	defer p.mu.Unlock()
	next := len(p.history[name])
	for next > 0 && p.history[name][next-1].revision > after {
		if next--; after == 0 {
			break
		}
	}
	p.watches++
	reader, writer := io.Pipe()
	go func() {
		for open := true; open; {
			p.mu.Lock()
			pending, changed := p.history[name][next:], p.changed
			p.mu.Unlock()
			for _, c := range pending {
				_, _ = writer.Write(p.frame(c)) // It fails once the reader has gone.
				next++
			}
			select {
			case <-changed:
			case <-req.Context().Done():
				open = false
			}
		}
		_ = writer.Close()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.watches--
	}()
	return reader
}

func (p port) frame(c change) []byte {
	event := metav1.WatchEvent{Type: string(watch.Modified), Object: runtime.RawExtension{Raw: encode(shifted(c.lease, -p.ahead))}}
	if c.deleted {
		event.Type = string(watch.Deleted)
	}
	data, err := event.Marshal()
	if err != nil {
		panic(err)
	}
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...) //nolint:gosec // A Lease is small.
}
