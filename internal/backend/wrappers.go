package backend

import (
	"context"
	"reflect"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

var (
	clientType = reflect.TypeFor[client.Client]()
	// libraryPath is the root package, whose only client is Guard.
	libraryPath, _, _ = strings.Cut(reflect.TypeFor[controller]().PkgPath(), "/internal/")
)

// isPlain reports whether c is controller-runtime's real client, bare or inside only that package's own
// wrappers and Guard. No code of the caller's sees the requests of such a client.
func isPlain(c client.Client) bool {
	return reachesRealClient(reflect.ValueOf(c), func(wrapper reflect.Type) bool {
		return wrapper.PkgPath() == clientType.PkgPath() || wrapper.PkgPath() == libraryPath
	})
}

// IsReal reports whether c is controller-runtime's real client inside any wrappers, and so no mock or fake.
func IsReal(c client.Client) bool {
	return reachesRealClient(reflect.ValueOf(c), func(reflect.Type) bool { return true })
}

// reachesRealClient follows the first client that each wrapper has as a field. It goes by types because a
// mock may fail its test on any call that it does not expect.
func reachesRealClient(v reflect.Value, mayPass func(wrapper reflect.Type) bool) bool {
	for v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface {
		v = v.Elem()
	}
	if v.Kind() != reflect.Struct || !mayPass(v.Type()) {
		return false
	}
	if v.Type().PkgPath() == clientType.PkgPath() && v.Type().Name() == "client" {
		return true
	}
	for i := range v.NumField() {
		if v.Field(i).Type().Implements(clientType) {
			return reachesRealClient(v.Field(i), mayPass)
		}
	}
	return false
}

type ownRequestKey struct{}

// own marks the context of a request that the library makes for itself.
func own(ctx context.Context) context.Context { return context.WithValue(ctx, ownRequestKey{}, true) }

// IsOwnRequest reports whether ctx belongs to a request that the library makes for itself. Guard lets those
// pass, or one lost hold would keep every other from being renewed or released.
func IsOwnRequest(ctx context.Context) bool { return ctx.Value(ownRequestKey{}) != nil }
