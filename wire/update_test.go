package wire

import (
	"reflect"
	"testing"
)

func TestEachStoredOptionCanBeUpdatedByItself(t *testing.T) {
	checkUpdates(t, TopicUpdate.Apply)
	checkUpdates(t, SubscriptionUpdate.Apply)
}

func checkUpdates[U any, O comparable](t *testing.T, apply func(U, O) O) {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[O]()) {
		if field.Name == "Start" { // it is not stored
			continue
		}
		var u U
		var zero, want O
		option := reflect.ValueOf(&want).Elem().FieldByName(field.Name)
		switch option.Kind() {
		case reflect.Bool:
			option.SetBool(true)
		case reflect.String:
			option.SetString("x")
		default:
			option.Set(reflect.ValueOf(1).Convert(field.Type))
		}
		if got := apply(u, want); got != want {
			t.Errorf("an empty update gave %+v, want %+v", got, want)
		}
		change := reflect.ValueOf(&u).Elem().FieldByName(field.Name)
		if !change.IsValid() {
			t.Fatalf("%T has no field %s", u, field.Name)
		}
		change.Set(option.Addr())
		if got := apply(u, zero); got != want {
			t.Errorf("updating %s gave %+v, want %+v", field.Name, got, want)
		}
	}
}
