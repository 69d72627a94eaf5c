package backend

import (
	"net/http"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"

	"github.com/leaselock/leaselock/internal/store"
)

// qps limits all requests but renewals and releases, whose rate the number of holds already bounds.
const qps = 1000

// ForConfig returns a Store with a client of its own, which shares no rate limiter with cfg's other users,
// reads the Date header, and can change its connection. It speaks protobuf unless cfg asks for JSON. It
// does not change cfg.
func ForConfig(cfg *rest.Config) (*store.Store, error) {
	leases, line := &clientset{}, &connection{}
	s := store.New(leases)
	s.OnSilence = line.suspect
	own := *cfg
	own.ContentConfig = rest.ContentConfig{
		ContentType:        runtime.ContentTypeProtobuf,
		AcceptContentTypes: runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON,
	}
	if cfg.ContentType == runtime.ContentTypeJSON ||
		cfg.ContentType == "" && cfg.AcceptContentTypes == runtime.ContentTypeJSON {
		own.ContentConfig = rest.ContentConfig{
			ContentType: runtime.ContentTypeJSON, AcceptContentTypes: runtime.ContentTypeJSON,
		}
	}
	own.RateLimiter, own.QPS, own.Burst = nil, qps, qps
	own.Timeout = 0 // It would cut watches short, and every other request has a deadline.
	if own.Proxy == nil {
		// This is the default, but naming it keeps client-go from sharing the transport with other clients.
		own.Proxy = http.ProxyFromEnvironment
	}
	if own.UserAgent == "" {
		own.UserAgent = rest.DefaultKubernetesUserAgent()
	}
	own.WrapTransport = transport.Wrappers(
		func(next http.RoundTripper) http.RoundTripper {
			line.next = next
			return line
		},
		cfg.WrapTransport,
		func(next http.RoundTripper) http.RoundTripper { return replyReader{next: next, store: s} },
	)
	c, err := coordinationv1client.NewForConfig(&own)
	if err != nil {
		return nil, err
	}
	leases.plain = coordinationv1client.New(singleShot{Interface: c.RESTClient()})
	leases.upkeep = coordinationv1client.New(singleShot{Interface: c.RESTClient(), unthrottled: true})
	return s, nil
}

// singleShot stops client-go from repeating a request by itself. That would hide from the caller why the first
// attempt failed and that it may have landed, and would sleep through the time that a hold has left.
type singleShot struct {
	rest.Interface
	unthrottled bool
}

func (s singleShot) Get() *rest.Request    { return s.Interface.Get().MaxRetries(0) }
func (s singleShot) Post() *rest.Request   { return s.Interface.Post().MaxRetries(0) }
func (s singleShot) Delete() *rest.Request { return s.Interface.Delete().MaxRetries(0) }

func (s singleShot) Patch(pt types.PatchType) *rest.Request {
	req := s.Interface.Patch(pt).MaxRetries(0)
	if s.unthrottled {
		return req.Throttle(nil)
	}
	return req
}
